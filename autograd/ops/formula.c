// Kernels compile the formulas of kernels/pointwise_ops.h. This file reads the same formulas as text, and runs each
// operator and each spk_NAME in them as the table's op of that name. So a gradient is made of ops that have gradients,
// and one entry gives derivatives of every order.
#include "autograd/ops/formula.h"

#include <math.h>
#include <string.h>

#include "autograd/ops/operands.h"

// Taken apart, its exponential would overflow, and the next derivative would be 0 times infinity.
#undef SPK_SIGMOID
#define SPK_SIGMOID(x) spk_sigmoid(x)

#define TEXT(formula) #formula
#define DESCRIBE(name, kind, value, reads_a, grad_a, reads_b, grad_b) {#name, {TEXT(grad_a), TEXT(grad_b)}},
static const struct { const char *name, *gradients[2]; } ops[] = {SPK_POINTWISE_OPS(DESCRIBE)};

// As in C, a higher rank binds more tightly.
static const struct {
    const char *sign;
    int rank;
    spk_pointwise_op op;
} operators[] = {{"*", 6, SPK_OP_mul}, {"/", 6, SPK_OP_div},          {"+", 5, SPK_OP_add},
                 {"-", 5, SPK_OP_sub}, {"<=", 4, SPK_OP_le},          {">=", 4, SPK_OP_ge},
                 {"<", 4, SPK_OP_lt},  {">", 4, SPK_OP_gt},           {"==", 3, SPK_OP_eq},
                 {"!=", 3, SPK_OP_ne}, {"&&", 2, SPK_OP_logical_and}, {"||", 1, SPK_OP_logical_or}};

typedef struct {
    const char *text;  // what is left to read
    sp_tensor *a, *b, *g;
} reader;

// ---- Running ops ----

static double value_of(const sp_tensor *number) {
    const void *data = spi_host_data(number);
    return number->view.dtype == SP_F64 ? *(const double *)data : (double)*(const int64_t *)data;
}

// What is computed from plain numbers alone stays a plain number. b is NULL for an op with one operand.
static sp_tensor *apply(spk_pointwise_op op, sp_tensor *a, sp_tensor *b) {
    if (sp_error()) return NULL;
    if (!a->is_number || (b && !b->is_number)) return spi_pointwise(op, b ? SP_TENSORS(a, b) : SP_TENSORS(a));
    sp_tensor *number = sp_number(0);
    spi_map(op, number, a, b);
    return number;
}

// Of type T, which is the current dtype.
static sp_tensor *as_real(sp_tensor *x) {
    if (!x) return NULL;
    return x->is_number ? sp_number(value_of(x)) : sp_cast(x, spi_current_settings()->dtype);
}

static sp_tensor *call(const char *name, sp_tensor *const x[3]) {
    if (sp_error()) return NULL;
    if (strcmp(name, "T") == 0) return as_real(x[0]);
    if (strcmp(name, "where") == 0)
        return x[0]->is_number ? x[value_of(x[0]) != 0 ? 1 : 2] : sp_where(x[0], x[1], x[2]);
    if (strcmp(name, "gauss") == 0) return sp_exp(sp_neg(sp_mul(x[0], x[0])));
    for (int op = 0; op < SPK_OP_COUNT; op++) {
        if (strcmp(name, ops[op].name) == 0) return apply(op, x[0], x[1]);
    }
    return sp_fail("the formula of its gradient calls %s, which is no op", name);
}

// ---- Reading ----

static bool take(reader *r, const char *word) {
    while (*r->text == ' ') r->text++;
    size_t length = strlen(word);
    if (*r->text != *word || strncmp(r->text, word, length) != 0) return false;
    r->text += length;
    return true;
}

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

// strtod would follow the locale.
static double read_number(reader *r) {
    long double digits = 0, divisor = 1;
    for (bool in_fraction = false; is_digit(*r->text) || *r->text == '.'; r->text++) {
        if (in_fraction) divisor *= 10;
        if (*r->text == '.') in_fraction = true;
        if (*r->text != '.') digits = 10 * digits + (*r->text - '0');
    }
    if (take(r, "e")) divisor *= pow(10, take(r, "-") ? read_number(r) : -read_number(r));
    return (double)(digits / divisor);
}

static sp_tensor *read_expression(reader *r, int least_rank);

static sp_tensor *read_operand(reader *r) {
    if (take(r, "-")) return apply(SPK_OP_neg, read_operand(r), NULL);
    if (take(r, "!")) return apply(SPK_OP_logical_not, read_operand(r), NULL);
    if (is_digit(*r->text)) return sp_number(read_number(r));
    char name[32] = "";
    take(r, "spk_");
    for (size_t i = 0; i + 1 < sizeof name && *r->text && !strchr(" (),*/+-<>=!&|", *r->text); i++)
        name[i] = *r->text++;
    if (!take(r, "(")) {
        sp_tensor *x = name[1] ? NULL : *name == 'g' ? r->g : *name == 'b' ? r->b : r->a;
        return x ? x : sp_fail("the formula of its gradient reads %s, which was not saved", name);
    }
    sp_tensor *arguments[3] = {read_expression(r, 0)};
    for (int i = 1; i < 3 && take(r, ","); i++) arguments[i] = read_expression(r, 0);
    take(r, ")");
    return *name ? call(name, arguments) : arguments[0];
}

static sp_tensor *read_expression(reader *r, int least_rank) {
    sp_tensor *left = read_operand(r);
    for (size_t i = 0; i < sizeof operators / sizeof *operators && operators[i].rank >= least_rank && left;) {
        if (!take(r, operators[i++].sign)) continue;
        left = apply(operators[i - 1].op, left, read_expression(r, operators[i - 1].rank + 1));
        i = 0;
    }
    return left;
}

sp_tensor *spi_recorded_gradient(spk_pointwise_op op, int operand, sp_tensor *a, sp_tensor *b, sp_tensor *g) {
    sp_scope scope = spi_composite_begin(NULL, g);
    sp_dtype dtype = spi_sum_dtype(sp_dtype_of(g));
    sp_use_dtype(dtype);
    if (op == SPK_OP_gelu_tanh) a = sp_clamp(a, -100, 100);  // its slope is constant out there, but a^2 may overflow
    reader r = {ops[op].gradients[operand], as_real(a), as_real(b), as_real(g)};
    sp_tensor *grad = sp_error() ? NULL : read_expression(&r, 0);
    if (grad && *r.text) sp_fail("the formula of its gradient cannot be read at \"%.20s\"", r.text);
    if (grad && grad->is_number) grad = sp_full(sp_shape_of(g), value_of(grad), dtype);
    return sp_scope_return(scope, grad);
}
