#include "bpe.h"

#include <spool.h>
#include <stdlib.h>

// ---- The rules ----

bool bpe_rules_init(bpe_rules *rules, size_t most) {
    *rules = (bpe_rules){.capacity = 1};
    while (rules->capacity <= 2 * most) rules->capacity *= 2;
    rules->slots = calloc(rules->capacity, sizeof *rules->slots);
    return rules->slots || sp_fail("out of memory");
}

// The pair's rule, or the empty slot where it would go.
static bpe_rule *slot_of(const bpe_rules *rules, int32_t left, int32_t right) {
    const uint64_t pair = (uint64_t)(uint32_t)left << 32 | (uint32_t)right;
    for (size_t i = pair * 0x9E3779B97F4A7C15U >> 32;; i++) {
        bpe_rule *slot = &rules->slots[i & (rules->capacity - 1)];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

void bpe_add_rule(bpe_rules *rules, int32_t left, int32_t right, int32_t merged) {
    *slot_of(rules, left, right) = (bpe_rule){left, right, merged, ++rules->count};
}

// ---- Merging ----
// A word may be megabytes of one letter, so the pairs wait in a heap instead of being searched after each merge.

enum { GONE = -1 };  // in place of a token that has merged into its left neighbour

typedef struct {
    uint32_t previous, next;  // places in the word; past either end, one that is not below its length
} neighbours;

typedef struct {
    const bpe_rules *rules;
    int32_t *tokens;
    uint32_t length;
    neighbours *links;
    uint64_t *heap;  // rank << 32 | the place of the left token, so the least is the best rule's first pair
    size_t waiting;
} word;

static const bpe_rule *rule_at(const word *w, uint32_t place) {
    if (place >= w->length || w->tokens[place] == GONE || w->links[place].next >= w->length) return NULL;
    const bpe_rule *rule = slot_of(w->rules, w->tokens[place], w->tokens[w->links[place].next]);
    return rule->rank ? rule : NULL;
}

static void offer_pair(word *w, uint32_t place) {
    const bpe_rule *rule = rule_at(w, place);
    if (!rule) return;
    const uint64_t entry = (uint64_t)rule->rank << 32 | place;
    size_t i = w->waiting++;
    for (; i > 0 && w->heap[(i - 1) / 2] > entry; i = (i - 1) / 2) w->heap[i] = w->heap[(i - 1) / 2];
    w->heap[i] = entry;
}

static uint64_t take_best_pair(word *w) {
    const uint64_t best = w->heap[0], last = w->heap[--w->waiting];
    size_t i = 0;
    for (size_t child = 1; child < w->waiting; i = child, child = 2 * i + 1) {
        if (child + 1 < w->waiting && w->heap[child + 1] < w->heap[child]) child++;
        if (w->heap[child] >= last) break;
        w->heap[i] = w->heap[child];
    }
    w->heap[i] = last;
    return best;
}

static size_t merge_word(word *w) {
    for (uint32_t i = 0; i < w->length; i++) w->links[i] = (neighbours){i - 1, i + 1};
    for (uint32_t i = 0; i < w->length; i++) offer_pair(w, i);
    while (w->waiting) {
        const uint64_t entry = take_best_pair(w);
        const uint32_t left = (uint32_t)entry, right = w->links[left].next;
        const bpe_rule *rule = rule_at(w, left);
        if (!rule || rule->rank != (int32_t)(entry >> 32)) continue;  // one of the two has merged since
        w->tokens[left] = rule->merged;
        w->tokens[right] = GONE;
        const uint32_t next = w->links[left].next = w->links[right].next;
        if (next < w->length) w->links[next].previous = left;
        offer_pair(w, w->links[left].previous);
        offer_pair(w, left);
    }
    size_t count = 0;
    for (uint32_t i = 0; i < w->length; i = w->links[i].next) w->tokens[count++] = w->tokens[i];
    return count;
}

size_t bpe_merge(const bpe_rules *rules, int32_t *tokens, size_t count) {
    if (count < 2) return count;
    word w = {.rules = rules, .tokens = tokens, .length = (uint32_t)count};
    if (count < UINT32_MAX) {
        w.links = calloc(count, sizeof *w.links);
        w.heap = calloc(2 * count, sizeof *w.heap);  // each merge takes one entry, and adds at most two
    }
    const size_t remaining = w.links && w.heap ? merge_word(&w) : 0;
    if (!remaining) sp_fail("out of memory for a word of %zu bytes", count);
    free(w.links);
    free(w.heap);
    return remaining;
}
