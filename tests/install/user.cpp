// A user's C++ program, for the check beside it. It uses the macros that C++ has its own forms of, Jansson and libzip.
#include <spool.h>

int main() {
    sp_scope scope = sp_scope_open();
    sp_dsa_config config;
    sp_dsa_config_from_json("{\"hidden\": 3}", &config);
    sp_tensor *x = sp_set_requires_grad(sp_ones(SP_SHAPE(2, config.hidden)), true);
    sp_backward(sp_sum(sp_concat(SP_TENSORS(x, x), 0), SP_ALL_AXES));
    const double sum = sp_item(sp_sum(sp_grad(x), SP_ALL_AXES));
    sp_archive *archive = sp_archive_new();
    sp_archive_add(archive, "x", x);
    sp_archive_save(archive, "user.npz");
    const bool loaded = sp_archive_has(sp_archive_load("user.npz"), "x");
    sp_scope_close(scope);
    return sum == 12 && loaded ? 0 : 1;
}
