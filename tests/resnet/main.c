// ResNet-18 from spool's layers, under the names of timm's and torchvision's checkpoints. against_timm.py runs it.
#include <spool.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    sp_conv *conv;
    sp_batch_norm *norm;
} normed_conv;

typedef struct {
    normed_conv first, second, downsample;  // the last has layers only where the stride is 2
} basic_block;

enum { STAGES = 4, BLOCKS = 2 * STAGES };

typedef struct {
    sp_module *module;
    normed_conv stem;
    basic_block blocks[BLOCKS];
    sp_linear *fc;
} resnet;

static normed_conv normed_conv_new(sp_module *parent, const char *conv, const char *norm, int64_t in, int64_t out,
                                   int64_t size, int64_t stride) {
    sp_conv_config config = sp_conv_defaults(in, out, size, stride, size / 2);
    config.bias = false;
    return (normed_conv){sp_conv_new(parent, conv, config), sp_batch_norm_new(parent, norm, out, 1e-5, 0.1)};
}

static basic_block block_new(sp_module *module, int64_t in, int64_t out) {
    basic_block block = {.first = normed_conv_new(module, "conv1", "bn1", in, out, 3, out / in)};
    block.second = normed_conv_new(module, "conv2", "bn2", out, out, 3, 1);
    if (in != out) block.downsample = normed_conv_new(sp_module_new(module, "downsample"), "0", "1", in, out, 1, 2);
    return block;
}

static resnet resnet_new(void) {
    resnet net = {.module = sp_module_new(NULL, "resnet")};
    net.stem = normed_conv_new(net.module, "conv1", "bn1", 3, 64, 7, 2);
    for (int64_t i = 0, in = 64, out = 64; i < STAGES; i++, in = out, out *= 2) {
        sp_module *stage = sp_module_new(net.module, (const char *[]){"layer1", "layer2", "layer3", "layer4"}[i]);
        net.blocks[2 * i] = block_new(sp_module_new(stage, "0"), in, out);
        net.blocks[2 * i + 1] = block_new(sp_module_new(stage, "1"), out, out);
    }
    net.fc = sp_linear_new(net.module, "fc", 512, 1000);
    return net;
}

static sp_tensor *with_relu(normed_conv layer, sp_tensor *x, sp_tensor *residual) {
    return sp_batch_norm_forward_relu(layer.norm, sp_conv_forward(layer.conv, x), residual, false);
}

// [B, 3, H, W] -> [B, 1000]
static sp_tensor *logits_of(const resnet *net, sp_tensor *x) {
    x = sp_max_pool_with(with_relu(net->stem, x, NULL), sp_pool_options_defaults(3, 2, 1));
    for (const basic_block *block = net->blocks; block < net->blocks + BLOCKS; block++) {
        const normed_conv down = block->downsample;
        sp_tensor *skip = down.conv ? sp_batch_norm_forward(down.norm, sp_conv_forward(down.conv, x), false) : x;
        x = with_relu(block->second, with_relu(block->first, x, NULL), skip);
    }
    return sp_linear_forward(net->fc, sp_mean(sp_mean(x, 3), 2));
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("usage: resnet cpu|cuda|webgpu WEIGHTS.safetensors IMAGES.npy LOGITS.npy\n", stderr);
        return 2;
    }
    sp_scope scope = sp_scope_open();
    sp_use_device(strcmp(argv[1], "cuda") == 0 ? SP_CUDA : strcmp(argv[1], "webgpu") == 0 ? SP_WEBGPU : SP_CPU);
    sp_use_grad(false);
    const resnet net = resnet_new();
    sp_module_load(net.module, argv[2]);
    const bool ok = sp_npy_save(logits_of(&net, sp_to_device(sp_npy_load(argv[3]), sp_current_device())), argv[4]);
    if (!ok) fprintf(stderr, "resnet: %s\n", sp_error());
    sp_scope_close(scope);
    return !ok;
}
