// A physics-informed network. It solves Burgers' equation
//
//     u_t + u u_x = (0.01 / pi) u_xx      with u(x, 0) = -sin(pi x) and u(-1, t) = u(1, t) = 0, until t = 1,
//
// from no data: the loss is how far the network's own derivatives are from the equation, at random points. The wave
// steepens into a shock at x = 0. The exact solution is used only afterwards, to score the network.
#include <math.h>
#include <spool.h>
#include <stdio.h>

#include "cli/clock.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/outputs.h"

#define VISCOSITY (0.01 / M_PI)

enum { LAYERS = 5, WIDTH = 32, POINTS_IN_A_STEP = 256, DEFAULT_SECONDS = 60 };
enum { GRID_X = 256, GRID_T = 100 };

static const double RATE = 0.02;

// ---- The network ----

typedef struct {
    sp_module *module;
    sp_linear *layers[LAYERS];
} network;

static network network_new(void) {
    network net = {.module = sp_module_new(NULL, "pinn")};
    for (int i = 0; i < LAYERS; i++) {
        const char name[] = {(char)('0' + i), '\0'};
        net.layers[i] = sp_linear_new(net.module, name, i == 0 ? 2 : WIDTH, i == LAYERS - 1 ? 1 : WIDTH);
    }
    return net;
}

// Points [N, 2], each an x and a t -> u [N]. The layers' share is zero at t = 0 and at both ends, so the initial and
// the boundary conditions hold whatever the weights, and need no loss.
static sp_tensor *solution(const network *net, sp_tensor *points) {
    sp_tensor *x = sp_select(points, 1, 0), *t = sp_select(points, 1, 1);
    sp_tensor *h = sp_linear_forward(net->layers[0], points);
    for (int i = 1; i < LAYERS; i++) h = sp_linear_forward(net->layers[i], sp_tanh(h));
    sp_tensor *share = sp_mul(t, sp_sub(sp_number(1), sp_mul(x, x)));
    return sp_sub(sp_mul(share, sp_squeeze(h, 1)), sp_sin(sp_mul_scalar(x, M_PI)));
}

// What is left of the equation at each point -> [N]. A point's u depends on no other point, so the gradient of their
// sum holds the derivatives of each. Gradients are recorded like any result, and can be differentiated again.
static sp_tensor *residual(const network *net, sp_tensor *points, double viscosity) {
    sp_set_requires_grad(points, true);
    sp_tensor *u = solution(net, points), *slopes = sp_gradient(u, points);
    sp_tensor *u_x = sp_select(slopes, 1, 0), *u_t = sp_select(slopes, 1, 1);
    sp_tensor *u_xx = sp_select(sp_gradient(u_x, points), 1, 0);
    return sp_sub(sp_add(u_t, sp_mul(u, u_x)), sp_mul_scalar(u_xx, viscosity));
}

// ---- Training ----

static sp_tensor *random_points(int64_t count) {
    sp_tensor *x = sp_add_scalar(sp_mul_scalar(sp_rand(SP_SHAPE(count)), 2), -1);
    return sp_stack(SP_TENSORS(x, sp_rand(SP_SHAPE(count))), 1);
}

// A sharp shock is hard to find from scratch, so the first third of the training starts from a fluid that is ten times
// as thick, and thins it.
static double viscosity_at(double progress) { return VISCOSITY * pow(10, fmax(0, 1 - 3 * progress)); }

// For so many steps if that is not 0, or else for so many seconds.
static void train(const network *net, double seconds, int64_t steps) {
    sp_adamw_config config = sp_adamw_defaults(RATE);
    config.weight_decay = 0;
    sp_optimizer *optimizer = sp_adamw_new(net->module, config);
    for (int i = 1; i < LAYERS - 1; i++)
        sp_optimizer_use_muon(optimizer, sp_module_get(sp_module_of(net->layers[i]), "weight"));

    double start = seconds_now(), progress = 0;
    for (int64_t step = 1, reports = 0; progress < 1 && !sp_error(); step++) {
        sp_scope scope = sp_scope_open();
        sp_tensor *left = residual(net, random_points(POINTS_IN_A_STEP), viscosity_at(progress));
        // Not the squares: the few points that fall into the shock would drown all the others.
        sp_tensor *loss = sp_mean(sp_abs(left), SP_ALL_AXES);
        sp_zero_grad(net->module);
        sp_backward(loss);
        sp_optimizer_set_rate(optimizer, RATE * sp_cosine_schedule(progress, 0));
        sp_optimizer_step(optimizer);

        progress = steps ? (double)step / (double)steps : (seconds_now() - start) / seconds;
        if (10 * progress >= (double)(reports + 1) && !sp_error()) {
            printf("step %6lld  mean residual %.2e\n", (long long)step, sp_item(loss));
            fflush(stdout);
            reports++;
        }
        sp_scope_close(scope);
    }
}

// ---- Scoring ----

static double grid_x(int i) { return -1 + 2.0 * i / (GRID_X - 1); }
static double grid_t(int j) { return (double)j / (GRID_T - 1); }

// The Cole-Hopf transform turns the equation into that of heat, whose solution is an integral against a Gaussian.
static double exact(double x, double t) {
    double sum = 0, total_weight = 0;
    for (int k = -50; k <= 50; k++) {
        double z = k / 5.0, y = x - z * sqrt(4 * VISCOSITY * t);
        double weight = exp(-z * z - cos(M_PI * y) / (2 * M_PI * VISCOSITY));
        sum -= weight * sin(M_PI * y);
        total_weight += weight;
    }
    return sum / total_weight;
}

typedef struct {
    double u[GRID_T][GRID_X];
} field;

// Fills both fields. Returns the norm of their difference over that of the exact one.
static double compare(const network *net, field *learnt, field *truth) {
    double error = 0, size = 0;
    for (int j = 0; j < GRID_T; j++) {
        float points[GRID_X][2];
        for (int i = 0; i < GRID_X; i++) points[i][0] = (float)grid_x(i), points[i][1] = (float)grid_t(j);
        sp_scope scope = sp_scope_open();
        sp_to_array(solution(net, sp_from_array(points, SP_SHAPE(GRID_X, 2), SP_F32)), learnt->u[j], GRID_X, SP_F64);
        sp_scope_close(scope);
        for (int i = 0; i < GRID_X; i++) {
            truth->u[j][i] = exact(grid_x(i), grid_t(j));
            error += pow(learnt->u[j][i] - truth->u[j][i], 2);
            size += pow(truth->u[j][i], 2);
        }
    }
    return sqrt(error / size);
}

// ---- The picture: u over x at a few times, as SVG ----

static void draw_curve(FILE *file, const double *u, const char *colour, const char *style) {
    fprintf(file, "<polyline fill='none' stroke='%s' %s points='", colour, style);
    for (int i = 0; i < GRID_X; i++) fprintf(file, "%.1f,%.1f ", 400 + 360 * grid_x(i), 250 - 200 * u[i]);
    fprintf(file, "'/>\n");
}

static bool draw(const char *path, const field *learnt, const field *truth) {
    FILE *file = fopen(path, "w");
    if (!file) return sp_fail("cannot write %s", path);
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 480' font-family='sans-serif'>\n"
            "<rect width='800' height='480' fill='white'/><path d='M40 250H760M400 50V450' stroke='silver'/>\n"
            "<text x='40' y='28'>u for x from -1 to 1: the network in colour, the exact solution dashed</text>\n");
    const char *const colours[] = {"royalblue", "teal", "goldenrod", "crimson"};
    for (int curve = 0; curve < 4; curve++) {
        int j = curve * (GRID_T - 1) / 3;
        draw_curve(file, learnt->u[j], colours[curve], "stroke-width='4'");
        draw_curve(file, truth->u[j], "black", "stroke-dasharray='4'");
        fprintf(file, "<text x='680' y='%d' fill='%s'>t = %.2f</text>\n", 70 + 22 * curve, colours[curve], grid_t(j));
    }
    fprintf(file, "</svg>\n");
    bool written = !ferror(file);
    return (fclose(file) == 0 && written) || sp_fail("cannot write %s", path);
}

// ---- The program ----

static bool solve(double seconds, int64_t steps, const char *picture) {
    static field learnt, truth;
    network net = network_new();
    train(&net, seconds, steps);
    double error = compare(&net, &learnt, &truth);
    if (sp_error() || !draw(picture, &learnt, &truth)) return false;
    printf("wrote %s\nrelative error %.2g\n", picture, error);
    return true;
}

int main(int argc, char **argv) {
    double seconds = 0;
    int64_t steps = 0, seed = 0;
    const char *picture = "pinn.svg";
    int device = DEVICE_AUTO, status = 0;
    const flag flags[] = {
        {"--seconds", "S", "how long to train (default 60)", .real = &seconds, .min = 0.001, .max = 1e6},
        {"--steps", "N", "or how many steps", .integer = &steps, .min = 1, .max = 1e9},
        {"--seed", "N", "for the weights and the points", .integer = &seed, .max = MAX_SEED},
        {"--out", "FILE", "the picture of the solution, as SVG", .text = &picture},
        DEVICE_FLAG(&device),
        {0},
    };
    const flag_command command = {"pinn", "[FLAG]...", "Solves Burgers' equation with a physics-informed network.",
                                  flags, NULL};
    if (!flags_read(&command, argc, argv, &status)) return status;
    if (seconds > 0 && steps) return flags_refuse(&command, "give --seconds or --steps, not both");
    if (seconds == 0) seconds = DEFAULT_SECONDS;

    sp_scope scope = command_begin(device);
    sp_use_mixed_precision(false);
    sp_seed((uint64_t)seed);
    const bool ok = outputs_add(&(output_list){0}, "--out", picture, OUTPUT_STREAM) && solve(seconds, steps, picture);
    return command_end(scope, command.name, ok);
}
