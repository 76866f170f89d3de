#include "nn/formats/zip_file.h"

#define ZIP_FILE "a zip file, as numpy.savez and torch.save write,"
#define INSTALL "libzip-dev (Debian, Ubuntu, Alpine), libzip-devel (Fedora) or libzip (Arch, conda-forge)"

#if __has_include(<zip.h>)

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <zip.h>

#include "tensor/tensor.h"

// ---- The library ----

// clang-format off
#define FUNCTIONS(F) \
    F(source_function_create) F(source_seek_compute_offset) F(source_buffer_fragment) F(source_free) \
    F(open_from_source) F(close) F(discard) F(get_num_entries) F(stat_index) F(file_add) F(set_file_compression) \
    F(fopen_index) F(fread) F(fclose) F(strerror) F(file_strerror) F(error_strerror) F(error_fini)
// clang-format on

#define DECLARE(name) __typeof__ (&zip_##name)(name);
static struct {
    FUNCTIONS(DECLARE)
    bool is_loaded;
} zip;

static void load_library(void) {
    static const char *const names[] = {"libzip.so.5", "libzip.so.4", "libzip.5.dylib"};  // 4 is Debian's name for 5
    void *library = NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names && !library; i++) library = dlopen(names[i], RTLD_NOW);
#define FIND(name) &&(zip.name = dlsym(library, "zip_" #name))
    zip.is_loaded = library FUNCTIONS(FIND);
}

static bool check_library(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_library);
    return zip.is_loaded || sp_fail(ZIP_FILE " needs libzip 1.4 or later: install " INSTALL);
}

// ---- The file, as libzip sees it ----

typedef struct {
    const spi_input *input;  // one of these two
    FILE *output;
    int64_t size, position;  // for reading; an output starts empty
} stream;

static zip_int64_t checked(zip_int64_t result) {
    if (result < 0) sp_fail("%s", strerror(errno));
    return result;
}

static zip_int64_t serve(void *state, void *data, zip_uint64_t length, zip_source_cmd_t command) {
    stream *s = state;
    const zip_source_args_seek_t *seek = data;
    switch (command) {
        case ZIP_SOURCE_SUPPORTS: return s->output ? ZIP_SOURCE_SUPPORTS_WRITABLE : ZIP_SOURCE_SUPPORTS_SEEKABLE;
        case ZIP_SOURCE_STAT:
            *(zip_stat_t *)data = (zip_stat_t){.valid = ZIP_STAT_SIZE, .size = s->size};
            return sizeof(zip_stat_t);
        case ZIP_SOURCE_OPEN: return s->position = 0;
        case ZIP_SOURCE_TELL: return s->position;
        case ZIP_SOURCE_SEEK: {
            int64_t target = zip.source_seek_compute_offset(s->position, s->size, data, length, NULL);
            if (target >= 0) s->position = target;
            return target < 0 ? -1 : 0;
        }
        case ZIP_SOURCE_READ: {
            int64_t count = spi_min((int64_t)length, s->size - s->position);
            if (count && !spi_read_bytes(s->input, s->position, data, count)) return -1;
            s->position += count;
            return count;
        }
        case ZIP_SOURCE_WRITE: return spi_write_bytes(s->output, data, length) ? (zip_int64_t)length : -1;
        case ZIP_SOURCE_SEEK_WRITE: return checked(fseeko(s->output, seek->offset, seek->whence));
        case ZIP_SOURCE_TELL_WRITE: return checked(ftello(s->output));
        case ZIP_SOURCE_ERROR:  // any failure but a seek outside the file has recorded its own error
            memcpy(data, (const int[]){ZIP_ER_INCONS, 0}, 2 * sizeof(int));
            return 2 * sizeof(int);
        default: return 0;  // the callers open, close, commit and remove the file
    }
}

static zip_t *open_stream(stream *s) {
    if (!check_library()) return NULL;
    zip_error_t error = {0};
    zip_source_t *source = zip.source_function_create(serve, s, &error);
    zip_t *file = source ? zip.open_from_source(source, s->output ? ZIP_TRUNCATE : ZIP_RDONLY, &error) : NULL;
    if (!file) {
        sp_fail("%s: %s", s->output ? "libzip" : ZIP_FILE " is truncated or damaged", zip.error_strerror(&error));
        zip.source_free(source);
    }
    zip.error_fini(&error);
    return file;
}

// ---- Reading ----

enum { BEST_DEFLATE_RATIO = 1032 };  // 258 bytes from two bits

// Takes the member's bytes from `unclaimed`. So a file asks for memory in proportion to its size, even where members
// overlap.
static bool check_sizes(const zip_stat_t *member, uint64_t *unclaimed) {
    const bool is_stored = member->comp_method == ZIP_CM_STORE;
    if (member->encryption_method != ZIP_EM_NONE) return sp_fail("it is encrypted");
    if (!is_stored && member->comp_method != ZIP_CM_DEFLATE)
        return sp_fail("it is compressed by method %d, and only deflate is read", member->comp_method);
    if (member->comp_size > *unclaimed) return sp_fail("damaged: the members take more bytes than the file has");
    *unclaimed -= member->comp_size;
    if (is_stored ? member->size == member->comp_size : member->size / BEST_DEFLATE_RATIO <= member->comp_size)
        return true;
    return sp_fail("damaged: %" PRIu64 " bytes cannot unpack to %" PRIu64, member->comp_size, member->size);
}

static bool read_next(void *member, int64_t offset, void *bytes, size_t count) {
    (void)offset;
    for (size_t done = 0; done < count;) {
        zip_int64_t got = zip.fread(member, (char *)bytes + done, spi_min((int64_t)(count - done), 1 << 20));
        if (got <= 0) return sp_fail("damaged: %s", got ? zip.file_strerror(member) : "it is shorter than it says");
        done += got;
    }
    return true;
}

// libzip compares the checksum at the read that finds nothing more.
static bool check_end(zip_file_t *member) {
    char byte;
    zip_int64_t got = zip.fread(member, &byte, 1);
    return !got || sp_fail("damaged: %s", got < 0 ? zip.file_strerror(member) : "it is longer than it says");
}

bool spi_zip_read(const spi_input *input, bool (*take)(const char *name, const spi_input *member, void *context),
                  void *context) {
    stream source = {.input = input, .size = input->size};
    zip_t *file = open_stream(&source);
    if (!file) return false;
    uint64_t unclaimed = input->size;
    for (zip_int64_t i = 0, count = zip.get_num_entries(file, 0); i < count && !sp_error(); i++) {
        zip_stat_t about;
        if (zip.stat_index(file, i, 0, &about) != 0) {
            sp_fail("damaged: %s", zip.strerror(file));
            break;
        }
        sp_scope scope = sp_scope_open_named(about.name);
        const bool is_folder = !about.size && *about.name && about.name[strlen(about.name) - 1] == '/';
        zip_file_t *member = !is_folder && check_sizes(&about, &unclaimed) ? zip.fopen_index(file, i, 0) : NULL;
        if (!member && !is_folder) sp_fail("damaged: %s", zip.strerror(file));
        const spi_input bytes = {(int64_t)about.size, read_next, member, .is_sequential = true, input->options};
        if (member && take(about.name, &bytes, context)) check_end(member);
        if (member) zip.fclose(member);
        sp_scope_close(scope);
    }
    zip.discard(file);
    return !sp_error();
}

// ---- Writing ----

static bool add_member(zip_t *file, const spi_zip_member *member, bool compress) {
    enum { LEVEL = 6 };  // zlib's default, and so NumPy's; libzip's is the slowest
    const zip_buffer_fragment_t parts[] = {{(void *)member->parts[0], member->sizes[0]},
                                           {(void *)member->parts[1], member->sizes[1]}};
    zip_source_t *source = zip.source_buffer_fragment(file, parts, member->sizes[1] ? 2 : 1, 0);
    zip_int64_t index = source ? zip.file_add(file, member->name, source, ZIP_FL_ENC_UTF_8) : -1;
    if (index < 0) zip.source_free(source);
    return index >= 0 && zip.set_file_compression(file, index, compress ? ZIP_CM_DEFLATE : ZIP_CM_STORE, LEVEL) == 0;
}

bool spi_zip_write(FILE *file, const void *contents) {
    const spi_zip_contents *all = contents;
    // libzip writes no file without members: that is just the record which ends the list of them.
    if (!all->count) return check_library() && spi_write_bytes(file, (const char[22]){"PK\5\6"}, 22);
    stream target = {.output = file};
    zip_t *made = open_stream(&target);
    if (!made) return false;
    bool ok = true;
    for (int i = 0; i < all->count && ok; i++) {
        ok = strlen(all->members[i].name) <= UINT16_MAX || sp_fail("a name in a zip file takes at most 65,535 bytes");
        ok = ok && add_member(made, &all->members[i], all->compress);
    }
    if (ok && zip.close(made) == 0) return true;
    sp_fail("libzip: %s", zip.strerror(made));
    zip.discard(made);
    return false;
}

#else

static bool refuse(void) {
    return sp_fail(ZIP_FILE " needs libzip, which this spool was built without: install " INSTALL
                            ", and build spool anew");
}

bool spi_zip_read(const spi_input *input, bool (*take)(const char *name, const spi_input *member, void *context),
                  void *context) {
    (void)input, (void)take, (void)context;
    return refuse();
}

bool spi_zip_write(FILE *file, const void *contents) {
    (void)file, (void)contents;
    return refuse();
}

#endif
