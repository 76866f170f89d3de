#include "tensor/object.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/allocator.h"

enum { LIVE = 0x5B0011FE, DEAD = 0x5B00DEAD };

void *spi_object_new(const char *kind, size_t size, void (*destroy)(void *object)) {
    spi_object *object = spi_calloc(1, size);
    if (object) *object = (spi_object){.mark = LIVE, .references = 1, .kind = kind, .destroy = destroy};
    return object;
}

bool spi_check_object(const void *pointer, const char *kind, const char *what) {
    const spi_object *object = pointer;
    if (!pointer) return sp_fail("%s is NULL", what);
    uint32_t mark = (uintptr_t)pointer % _Alignof(spi_object) ? 0 : object->mark;
    if (mark == DEAD && spi_keeps_dead_objects)
        return sp_fail("%s is %s that is used after its scope closed, or after its release", what, object->kind);
    if (mark != LIVE) {
        return sp_fail("%s is not %s, or is used after its scope closed (SPOOL_CHECK=1 finds all of those)", what,
                       kind ? kind : "an object");
    }
    return !kind || object->kind == kind || strcmp(object->kind, kind) == 0 ||
           sp_fail("%s is %s, and not %s", what, object->kind, kind);
}

bool spi_is_sole_owner(const void *object) {
    return __atomic_load_n(&((const spi_object *)object)->references, __ATOMIC_ACQUIRE) == 1;
}

spi_key *spi_key_new(const char *prefix, const char *name) {
    size_t size = (prefix ? strlen(prefix) + 1 : 0) + strlen(name) + 1;
    spi_key *key = spi_object_new("a key", sizeof *key + size, NULL);
    if (key) (void)snprintf(key->text, size, "%s%s%s", prefix ? prefix : "", prefix ? "." : "", name);
    return key;
}

// ---- Dead objects ----

bool spi_keeps_dead_objects;

__attribute__((constructor)) static void read_environment(void) {
    const char *check = getenv("SPOOL_CHECK");
    spi_keeps_dead_objects = check && *check == '1';
}

// Puts a dead object in quarantine, and returns the one that has been there longest if it is full; else NULL.
static void *quarantine(spi_object *object) {
    enum { CAPACITY = 1 << 20 };
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static spi_object *oldest, *newest;
    static size_t count;
    object->next_dead = NULL;
    pthread_mutex_lock(&lock);
    *(newest ? &newest->next_dead : &oldest) = object;
    newest = object;
    spi_object *released = ++count > CAPACITY ? oldest : NULL;
    if (released) oldest = released->next_dead;
    pthread_mutex_unlock(&lock);
    return released;
}

// ---- References ----

void sp_retain(void *object) {
    if (object && spi_check_object(object, NULL, "retain: the pointer"))
        __atomic_fetch_add(&((spi_object *)object)->references, 1, __ATOMIC_RELAXED);
}

void sp_release(void *pointer) {
    // What dies with an object joins a list, since recursion down a chain of a million ops would overflow the stack.
    static _Thread_local spi_object *dying;
    static _Thread_local bool destroying;
    spi_object *object = pointer;
    if (!object || !spi_check_object(object, NULL, "release: the pointer")) return;
    if (__atomic_sub_fetch(&object->references, 1, __ATOMIC_ACQ_REL) > 0) return;
    object->next_dead = dying;
    dying = object;
    if (destroying) return;
    destroying = true;
    while ((object = dying)) {
        dying = object->next_dead;
        if (object->destroy) object->destroy(object);
        *(volatile uint32_t *)&object->mark = DEAD;  // a plain store before free would be dropped
        free(spi_keeps_dead_objects ? quarantine(object) : object);
    }
    destroying = false;
}
