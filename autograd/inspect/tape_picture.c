// The tape in Graphviz's dot language. Data flows down: leaves are ellipses, ops are boxes, and arrows carry shapes.
#include <search.h>
#include <stdlib.h>

#include "autograd/tape.h"
#include "spool_inspect.h"
#include "tensor/text.h"

// Vertices are numbered as they are found, so that one graph always gives one text.
typedef struct {
    const spi_vertex *vertex;
    size_t number;
} numbered;

typedef struct {
    spi_text *text;
    void *by_address;  // a search tree
    numbered **in_order;
    size_t count;
} picture;

static int by_address(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const numbered *)a)->vertex, right = (uintptr_t)((const numbered *)b)->vertex;
    return (left > right) - (left < right);
}

// An op's name is the user's text, and must not be taken for dot syntax, an escape or an HTML entity.
static void append_label(spi_text *text, const char *label) {
    for (const unsigned char *c = (const unsigned char *)label; *c; c++) {
        if (*c == '&') {
            spi_text_append(text, "&amp;");
        } else if (*c < ' ') {
            spi_text_append(text, "%s", *c == '\n' ? "\\n" : " ");
        } else {
            spi_text_append(text, "%s%c", *c == '"' || *c == '\\' ? "\\" : "", *c);
        }
    }
}

// Draws a vertex the first time that it is met.
static size_t number_of(picture *picture, const spi_vertex *vertex) {
    numbered *const *found = tfind(&(numbered){vertex, 0}, &picture->by_address, by_address);
    if (found) return (*found)->number;
    numbered *entry = spi_calloc(1, sizeof *entry);
    if (!entry || !spi_grow(&picture->in_order, picture->count, sizeof(numbered *))) {
        free(entry);
        return 0;
    }
    *entry = (numbered){vertex, picture->count};
    picture->in_order[picture->count++] = entry;
    if (!tsearch(entry, &picture->by_address, by_address)) sp_fail("out of host memory");

    spi_text_append(picture->text, "  n%zu [%slabel=\"", entry->number, vertex->is_leaf ? "shape=ellipse, " : "");
    const spi_key *key = vertex->is_leaf ? ((const spi_leaf *)vertex)->key : NULL;
    append_label(picture->text, !vertex->is_leaf ? ((const sp_op *)vertex)->name : key ? key->text : "leaf");
    spi_text_append(picture->text, "\"];\n");
    return entry->number;
}

const char *sp_tape_to_dot(const sp_tensor *x) {
    if (!spi_present(x, "tape_to_dot: the tensor")) return NULL;
    picture picture = {.text = spi_text_new()};
    spi_text_append(picture.text, "digraph tape {\n  node [shape=box];\n  result [shape=plaintext];\n");
    if (x->tape) {
        size_t root = number_of(&picture, x->tape);
        spi_text_append(picture.text, "  n%zu -> result [label=\" %s %s\"];\n", root, sp_dtype_name(x->view.dtype),
                        SPI_SHAPE_TEXT(x));
    }
    for (size_t next = 0; next < picture.count && !sp_error(); next++) {
        const sp_op *op = (const sp_op *)picture.in_order[next]->vertex;
        for (int i = 0; !op->vertex.is_leaf && i < op->input_count; i++) {
            const spi_edge *edge = &op->inputs[i];
            if (!edge->vertex) continue;
            size_t source = number_of(&picture, edge->vertex);
            spi_text_append(picture.text, "  n%zu -> n%zu [label=\" %s %s\"];\n", source, next,
                            sp_dtype_name(edge->dtype), spi_shape_text(edge->shape).text);
        }
    }
    spi_text_append(picture.text, "}\n");
    for (size_t i = 0; i < picture.count; i++) {
        tdelete(picture.in_order[i], &picture.by_address, by_address);
        free(picture.in_order[i]);
    }
    free(picture.in_order);
    return spi_text_result(picture.text);
}
