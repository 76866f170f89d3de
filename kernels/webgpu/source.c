#include "kernels/webgpu/source.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FILES = 16, MOST_DEPTH = 32, MOST_DECLARATIONS = 512 };

typedef struct {
    const spk_shader *shader;
    FILE *out;
    const char *included[MOST_FILES];
    int files, loops;
    struct {
        const char *name;
        int64_t round;
    } loop[MOST_DEPTH];
} expansion;

static int word_length(const char *text) {
    int length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_') length++;
    return length;
}

// Whether the two start with the same word.
static bool same_word(const char *a, const char *b) {
    return *a == *b && word_length(a) == word_length(b) && strncmp(a, b, (size_t)word_length(a)) == 0;
}

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }
static const char *next_line(const char *text) { return text + strcspn(text, "\n") + (strchr(text, '\n') != NULL); }

static const spk_argument *argument_named(const spk_shader *shader, const char *word) {
    EACH_ARGUMENT(a, shader) {
        if (same_word(a->name, word) && (spk_is_array(a) || a->kind >= SPK_CONSTANT)) return a;
    }
    return NULL;
}

static int64_t value_of(const spk_shader *shader, const char *word) {
    if (*word == '!') return !value_of(shader, word + 1);
    if (isdigit((unsigned char)*word)) return strtol(word, NULL, 10);
    if (same_word(word, "SUBGROUPS")) return spi_webgpu.has_subgroups;
    if (same_word(word, "INT64")) return spi_webgpu.has_int64;
    const spk_argument *a = argument_named(shader, word);
    if (a && !spk_is_array(a)) return a->values[0];
    a = starts_with(word, "has_") ? argument_named(shader, word + 4) : NULL;
    return a && spk_is_array(a) && a->memory.buffer;
}

// ---- Directives and substitutions ----

// Copies code up to `end`, or to a closing bracket that it did not open, and returns where it stopped.
static const char *copy_code(expansion *e, const char *text, const char *end) {
    while (text < end && *text != ']') {
        const int length = word_length(text);
        const spk_argument *a = length ? argument_named(e->shader, text) : NULL;
        int loop = e->loops;
        while (loop > 0 && !same_word(e->loop[loop - 1].name, text)) loop--;
        if (loop) {
            fprintf(e->out, "%" PRId64 "u", e->loop[loop - 1].round);
            text += length;
        } else if (a && a->kind == SPK_TEXT) {
            copy_code(e, a->text, a->text + strlen(a->text));
            text += length;
        } else if (text[length] == '[') {
            const bool is_array = a && spk_is_array(a), is_bytes = is_array && strcmp(a->text, "u8") == 0;
            fprintf(e->out, "%.*s%s", length, text, is_bytes ? "_get(" : "[");
            if (is_array) fprintf(e->out, "p.%s_at + u32(", a->name);
            text = copy_code(e, text + length + 1, text + strlen(text));
            text += *text == ']';
            fputs(is_bytes ? "))" : is_array ? ")]" : "]", e->out);
        } else {
            const int field = *text == '.' ? 1 + word_length(text + 1) : 0;  // whose name is its own
            text += fwrite(text, 1, (size_t)spi_max(spi_max(length, field), 1), e->out) ?: 1;
        }
    }
    return text;
}

static void include(expansion *e, const char *name);

// Expands lines up to an #else, #endif or #end that they did not open, and returns that line. If not `on`, skips them.
static const char *expand(expansion *e, const char *line, bool on) {
    while (*line && !starts_with(line, "#e")) {
        const char *next = next_line(line);
        if (starts_with(line, "#if ")) {
            const bool holds = value_of(e->shader, line + 4);
            next = expand(e, next, on && holds);
            if (starts_with(next, "#else")) next = expand(e, next_line(next), on && !holds);
            next = next_line(next);
        } else if (starts_with(line, "#unroll ") && e->loops < MOST_DEPTH) {
            const char *name = line + 8;
            const int64_t rounds = on ? value_of(e->shader, name + word_length(name) + 1) : 0;
            const int depth = e->loops++;
            e->loop[depth].name = name;
            for (e->loop[depth].round = 0; e->loop[depth].round < rounds; e->loop[depth].round++)
                fputs(" {\n", e->out), expand(e, next, true), fputs(" }\n", e->out);
            e->loops--;
            next = next_line(expand(e, next, false));
        } else if (on && starts_with(line, "#include \"")) {
            include(e, line + 10);
        } else if (on) {
            const char *stop = copy_code(e, line, next);
            next = stop > line ? stop : next;
        }
        line = next;
    }
    return line;
}

static void include(expansion *e, const char *name) {
    const char *const *file = spk_wgsl_files;
    while (*file && !same_word(*file, name)) file += 2;
    for (int i = 0; i < e->files; i++) {
        if (e->included[i] == *file) return;
    }
    if (!*file || e->files == MOST_FILES)
        sp_fail("webgpu: cannot include %.*s.wgsl", word_length(name), name);
    else
        e->included[e->files++] = *file, expand(e, file[1], true);
}

// ---- Keeping what the kernel reaches ----

typedef struct {
    const char *start, *name;
    bool is_function, is_kept;
} declaration;

// The list ends with one that has only a start.
static void keep_named(FILE *out, declaration *list, const char *text, const char *end) {
    for (; text < end; text += spi_max(word_length(text) + (*text == '.' ? 1 + word_length(text + 1) : 0), 1)) {
        for (declaration *d = list; d->name; d++) {
            if (d->is_kept || !same_word(d->name, text) || (d->is_function && text[word_length(text)] != '(')) continue;
            d->is_kept = true;
            fwrite(d->start, 1, (size_t)(d[1].start - d->start), out);
            keep_named(out, list, d->name, d[1].start);
        }
    }
}

static void keep_reached(FILE *out, const char *text, const char *call) {
    declaration list[MOST_DECLARATIONS + 1];
    int count = 0;
    for (; *text && count < MOST_DECLARATIONS; text = next_line(text)) {
        if (!isalpha((unsigned char)*text)) continue;
        const char *name = text + strcspn(text, " ");
        list[count++] = (declaration){text, name + (*name == ' '), starts_with(text, "fn "), false};
    }
    list[count] = (declaration){.start = text};
    keep_named(out, list, call, call + strlen(call));
}

// ---- Declarations ----

static void declare_array(FILE *out, const spk_argument *a, int binding, bool writable) {
    const bool is_bytes = strcmp(a->text, "u8") == 0, is_added = a->kind == SPK_ADDED;
    const bool is_atomic = is_added || (is_bytes && a->kind == SPK_OUTPUT);
    const char *x = a->name, *type = is_bytes || (is_added && !spi_webgpu.has_float_atomics) ? "u32" : a->text;
    fprintf(out, "@group(0) @binding(%d) var<storage, %s> %s: array<%s%s%s>;\nconst has_%s = %s;\n", binding,
            writable ? "read_write" : "read", x, is_atomic ? "atomic<" : "", type, is_atomic ? ">" : "", x,
            a->memory.buffer ? "true" : "false");
    if (is_bytes) {
        fprintf(out, "fn %s_get(i: u32) -> u32 { return (%s%s[i / 4]) >> (i %% 4 * 8)) & 255; }\n", x,
                is_atomic ? "atomicLoad(&" : "(", x);
    }
    if (is_bytes && is_atomic) {
        fprintf(out,
                "fn %1$s_set(at: u32, value: u32) { let i = p.%1$s_at + at;"
                " atomicXor(&%1$s[i / 4], (%1$s_get(i) ^ (value & 255)) << (i %% 4 * 8)); }\n",
                x);
    } else if (is_added && spi_webgpu.has_float_atomics) {
        fprintf(out, "fn %1$s_add(at: u32, value: f32) { atomicAdd(&%1$s[p.%1$s_at + at], value); }\n", x);
    } else if (is_added) {
        fprintf(out,
                "fn %1$s_add(at: u32, value: f32) { let i = p.%1$s_at + at; loop { let old = atomicLoad(&%1$s[i]);"
                " if (atomicCompareExchangeWeak(&%1$s[i], old, bitcast<u32>(bitcast<f32>(old) + value)).exchanged)"
                " { break; } } }\n",
                x);
    }
}

static void declare(FILE *out, const spk_shader *shader, const char *function) {
    static const char *const types[] = {
        [SPK_UNSIGNED] = "u32", [SPK_SIGNED] = "i32", [SPK_FLOAT] = "f32", [SPK_VECTOR] = "vec4u"};
    fputs("@group(0) @binding(0) var<uniform> p: LaunchParameters;\nstruct LaunchParameters { launched: u32", out);
    EACH_ARGUMENT(a, shader) {
        if (spk_is_array(a))
            fprintf(out, ", %s_at: u32", a->name);
        else if (a->kind == SPK_VECTORS)
            fprintf(out, ", %s: array<vec4u, %" PRId64 ">", a->name, a->vectors.count);
        else if (a->kind < SPK_VECTORS)
            fprintf(out, ", %s: %s", a->name, types[a->kind]);
    }
    fputs(" }\n", out);
    int arrays = 0;
    EACH_ARGUMENT(a, shader) {
        if (spk_is_array(a)) declare_array(out, a, arrays + 1, shader->writable >> arrays & 1), arrays++;
        if (a->kind == SPK_CONSTANT) fprintf(out, "const %s = %" PRId64 "u;\n", a->name, a->values[0]);
        if (a->kind == SPK_FLAG) fprintf(out, "const %s = %s;\n", a->name, a->values[0] ? "true" : "false");
    }
    const bool subgroups = spi_webgpu.has_subgroups;
    fprintf(out,
            "const THREADS = %" PRId64
            "u;\nvar<private> subgroup_size: u32;\nvar<private> own_thread: u32;\n"
            "@compute @workgroup_size(THREADS) fn main(@builtin(workgroup_id) id_: vec3u,"
            " @builtin(num_workgroups) grid_: vec3u, @builtin(local_invocation_index) thread_: u32%s) {\n"
            "    subgroup_size = %s; own_thread = thread_; let group_ = id_.y * grid_.x + id_.x;\n",
            shader->threads, subgroups ? ", @builtin(subgroup_size) lanes_: u32" : "", subgroups ? "lanes_" : "1");
    if (value_of(shader, "EACH_ITEM"))
        fprintf(out, "    let i_ = group_ * THREADS + thread_; if (i_ < p.items) { %s(i_); }\n}\n", function);
    else
        fprintf(out, "    if (group_ < p.launched) { %s(group_, thread_); }\n}\n", function);
}

static bool closed(FILE *stream) {
    const bool failed = !stream || ferror(stream);
    return (stream && fclose(stream) == 0 && !failed) || sp_fail("out of host memory");
}

char *spk_shader_source(const spk_shader *shader) {
    const char *function = shader->kernel + word_length(shader->kernel) + 1;
    char *expanded = NULL, *source = NULL, call[80];
    size_t size;
    expansion e = {.shader = shader, .out = open_memstream(&expanded, &size)};
    if (e.out) include(&e, "prelude"), include(&e, shader->kernel);
    if (closed(e.out)) {
        FILE *out = open_memstream(&source, &size);
        (void)snprintf(call, sizeof call, "%s(", function);
        if (out) declare(out, shader, function), keep_reached(out, expanded, call);
        closed(out);
    }
    free(expanded);
    if (sp_error()) free(source);
    return sp_error() ? NULL : source;
}
