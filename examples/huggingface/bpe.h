// Byte-pair encoding: a word starts as one token for each byte, and neighbours merge by a ranked list of rules.
#ifndef HUGGINGFACE_BPE_H
#define HUGGINGFACE_BPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t left, right, merged;  // tokens
    int32_t rank;                 // from 1, and the lowest applies first. 0 marks an empty slot.
} bpe_rule;

// A hash table of rules, by their pair.
typedef struct {
    bpe_rule *slots;
    size_t capacity;  // a power of two
    int32_t count;
} bpe_rules;

// With room for `most` rules. The caller frees the slots.
bool bpe_rules_init(bpe_rules *rules, size_t most);
// The new rule ranks after all that came before it.
void bpe_add_rule(bpe_rules *rules, int32_t left, int32_t right, int32_t merged);

// Merges a word's tokens in place until no rule applies, and returns how many remain: 0 if memory ran out.
size_t bpe_merge(const bpe_rules *rules, int32_t *tokens, size_t count);

#endif
