// The table of op cases. ops_test.c runs the calls; op_cases.py runs the PyTorch expressions beside them and writes
// op_cases.safetensors. After changing a row, run that script again.
//
//     CASE(inputs, call, PyTorch expression)
//     ROUNDED(inputs, call, PyTorch expression)     the call itself rounds, so it is judged as bf16 is
//     REFUSED(inputs, call, part of the message)
//
// The inputs are a, b and c. "x[2,3]" fills that shape with the values of op_cases.py's pattern "x", over and over.
// "|" separates sets of inputs, each of which is run. Float inputs take the dtype under test and want a gradient.

// clang-format off

// Beside an ordinary shape: no axes, no elements, and enough for several threads and GPU blocks, with a ragged end.
#define SHAPES(p) p "[2,3] | " p "[] | " p "[0,3] | " p "[3,11003]"
#define UNARY(p) SHAPES(p) " | special[8] | ints[6] | ints32[6]"
#define PAIRS(p, q) p "[2,3] " q "[2,3] | " p "[2,1,2] " q "[3,1] | " p "[] " q "[3] | " p "[3] " q "[] | " \
                    p "[0,3] " q "[3] | " p "[131,259] " q "[259] | " p "[131,1] " q "[131,259]"
#define BINARY PAIRS("x", "y") " | special[8,1] special[8] | ints[6,1] divisors[4] | " \
               "ints32[6] divisors[] | ints[3] y[3]"
#define COMPARED BINARY " | ties[6] ties[6,1] | flags[4] flags[4,1] | flags[3] ints32[3]"
#define REDUCED "x[2,3,4] | x[1,1,1] | ties[2,3,4] | nans[2,2,3] | ints[2,3,2] | ints32[2,3,2] | flags[2,3,2] | " \
                "x[2,5003,3] | x[3,2,5003] | x[1031,9,5]"
#define EMPTY "x[0,2,3] | x[2,0,3] | x[2,3,0]"
#define ROWS "x[2,5] | x[2,3,2] | x[3,1] | x[0,3] | x[3,0] | wide[2,5] | x[3,5003] | x[1031,33] | x[130,257]"

// ---- New tensors ----
CASE("", sp_zeros(SP_SHAPE(2, 3)), "torch.zeros(2, 3)")
CASE("", sp_zeros(SP_NO_AXES), "torch.zeros(())")
CASE("", sp_ones(SP_SHAPE(3, 11003)), "torch.ones(3, 11003)")
CASE("", sp_ones(SP_SHAPE(2, 0)), "torch.ones(2, 0)")
CASE("", sp_full(SP_SHAPE(3), -2.5, SP_F64), "torch.full((3,), -2.5, dtype=torch.float64)")
CASE("", sp_full(SP_SHAPE(3), -INFINITY, SP_BF16), "torch.full((3,), -inf, dtype=torch.bfloat16)")
CASE("", sp_full(SP_SHAPE(3), -2.5, SP_I32), "torch.full((3,), -2.5).int()")
CASE("", sp_full(SP_SHAPE(3), 0.5, SP_BOOL), "torch.full((3,), 0.5).bool()")
CASE("", sp_arange(2, 11, 3), "torch.arange(2, 11, 3)")
CASE("", sp_arange(5, -5, -4), "torch.arange(5, -5, -4)")
CASE("", sp_arange(0, 40001, 1), "torch.arange(40001)")
CASE("", sp_arange(3, 1, 1), "torch.tensor(range(3, 1)).long()")
CASE("", sp_linspace(-1, 2.5, 9), "torch.linspace(-1, 2.5, 9)")
CASE("", sp_linspace(3, 0.1, 40001), "torch.linspace(3, 0.1, 40001)")
CASE("", sp_linspace(4, 5, 1), "torch.linspace(4, 5, 1)")
CASE("", sp_linspace(4, 5, 0), "torch.linspace(4, 5, 0)")
CASE("index[2,3] | index32[] | index[0] | index[5003]", sp_one_hot(a, 4), "F.one_hot(a.long(), 4)")
REFUSED("", sp_linspace(0, 1, -1), "linspace: the count is -1")
REFUSED("", sp_uniform(SP_SHAPE(2), 1, 0), "uniform: the bounds")
REFUSED("", sp_uniform(SP_SHAPE(2), 0, INFINITY), "uniform: the bounds")
REFUSED("index[3]", sp_one_hot(a, 2), "index 2")
REFUSED("index[3]", sp_one_hot(a, -1), "one_hot: the number of classes is -1")
REFUSED("x[3]", sp_one_hot(a, 2), "one_hot: the indices are f32")
REFUSED("", sp_arange(0, 5, 0), "step")
REFUSED("", sp_arange(INT64_MIN, INT64_MAX, 1), "overflow")
REFUSED("", sp_zeros(SP_SHAPE(2, -1)), "[2, -1]")
REFUSED("", sp_zeros(SP_SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 1)), "axes")
REFUSED("", sp_ones(SP_SHAPE(1LL << 40, 1LL << 40)), "overflow")
REFUSED("", sp_full(SP_SHAPE(1), 0, (sp_dtype)17), "dtype")

// ---- Casts and copies ----
CASE(SHAPES("x") " | special[8] | ints[6] | flags[3]", sp_cast(a, SP_F64), "a.double()")
ROUNDED(SHAPES("x") " | special[8] | ints[6] | flags[3]", sp_cast(a, SP_F32), "a.float()")
ROUNDED(SHAPES("x") " | special[8] | ints[6] | flags[3]", sp_cast(a, SP_BF16), "a.bfloat16()")
CASE(SHAPES("x") " | ints[6] | flags[3]", sp_cast(a, SP_I32), "a.int()")
CASE(SHAPES("x") " | ints32[6] | flags[3]", sp_cast(a, SP_I64), "a.long()")
CASE(UNARY("x"), sp_cast(a, SP_BOOL), "a.bool()")
CASE(UNARY("x") " | flags[5]", sp_clone(a), "a.clone()")
CASE("x[2,3] | x[131,259] | flags[67,35] | ints32[35,67]", sp_contiguous(sp_transpose(a, 0, 1)), "a.T.contiguous()")
CASE(SHAPES("x") " | flags[5]", sp_to_device(sp_to_device(a, SP_CPU), sp_device_of(a)), "a.clone()")
REFUSED("x[2]", sp_cast(a, (sp_dtype)-1), "dtype")
REFUSED("x[2]", sp_to_device(a, (sp_device)9), "device")

// ---- u8, which wraps, and casts to f16 ----
#define BYTES "bytes[7,1] bytes[7] | bytes[3,11003] bytes[] | bytes[7] ints32[7] | bytes[7] ints[] | bytes[7] flags[7] | bytes[7] y[7]"
CASE(SHAPES("x") " | ints[6] | ints32[6] | flags[3]", sp_cast(a, SP_U8), "a.long().byte()")
ROUNDED(SHAPES("x") " | special[8] | ints[6] | bytes[7] | flags[3]", sp_cast(a, SP_F16), "a.half()")
CASE("bytes[3,11003]", sp_cast(a, SP_F64), "a.double()")
CASE("", sp_full(SP_SHAPE(3), 255, SP_U8), "torch.full((3,), 255).byte()")
CASE(BYTES, sp_add(a, b), "a + b")
CASE(BYTES, sp_mul(a, b), "a * b")
CASE(BYTES, sp_maximum(a, b), "torch.maximum(a, b)")
CASE("bytes[7,1] bytes[7] | bytes[7] ints[7]", sp_sub(a, b), "a - b")
CASE("bytes[7,1] bytes[7] | bytes[7] ints[7]", sp_lt(a, b), "a < b")
CASE("bytes[7,1] bytes[7]", sp_pow(a, b), "a ** b")
CASE("bytes[7,1] bytes[3]", sp_floor_div(a, b), "a // b")
CASE("bytes[7,1] bytes[3]", sp_remainder(a, b), "a % b")
CASE("bytes[7]", sp_neg(a), "-a")
CASE("bytes[7]", sp_add(a, sp_integer(100)), "a + 100")
CASE("bytes[7]", sp_div(a, sp_integer(255)), "a / 255")
CASE("bytes[7]", sp_sqrt(a), "a.sqrt()")
CASE("bytes[7]", sp_clamp(a, 4, 199), "a.clamp(4, 199)")
CASE("bytes[2,5] | bytes[3,5003]", sp_sum(a, 1), "a.sum(1)")
CASE("bytes[2,5]", sp_mean(a, 1), "real(a).mean(1)")
CASE("bytes[2,5] | bytes[3,5003]", sp_max(a, 1), "a.amax(1)")
CASE("bytes[2,9]", sp_topk(a, 4, 1, NULL), "top(a, 4, 1)[0]")
CASE("bytes[2,3] flags[2,2]", sp_concat(SP_TENSORS(a, b), 1), "torch.cat([a, b], 1)")
CASE("bytes[3,5] index[4]", sp_index_select(a, 0, b), "a[b]")
CASE("bytes[3] index[7] bytes[7]", sp_scatter_add(a, 0, b, c), "a.scatter_add(0, b, c)")
CASE("x[256,2] bytes[7]", sp_apply_embedding(a, b), "a[b.long()]")
REFUSED("", sp_full(SP_SHAPE(1), 256, SP_U8), "256 does not fit in u8")

// ---- Views ----
CASE("x[2,3,2] | x[12] | flags[12]", sp_reshape(a, SP_SHAPE(3, -1)), "a.reshape(3, -1)")
CASE("x[1,1]", sp_reshape(a, SP_NO_AXES), "a.reshape(())")
CASE("x[]", sp_reshape(a, SP_SHAPE(1, -1)), "a.reshape(1, -1)")
CASE("x[0,6]", sp_reshape(a, SP_SHAPE(2, -1, 5)), "a.reshape(2, -1, 5)")
CASE("x[2,3,2]", sp_reshape(sp_transpose(a, 0, 1), SP_SHAPE(-1)), "a.transpose(0, 1).reshape(-1)")
CASE("x[3,1]", sp_reshape(sp_expand(a, SP_SHAPE(2, 3, 2)), SP_SHAPE(4, 3)), "a.expand(2, 3, 2).reshape(4, 3)")
CASE("x[2,3,2] | x[2,0,3]", sp_transpose(a, 0, -1), "a.transpose(0, -1)")
CASE("x[]", sp_squeeze(sp_transpose(a, 0, -1), 0), "a.transpose(0, -1).squeeze(0)")
CASE("x[2,3]", sp_transpose(a, 1, -1), "a.transpose(1, -1)")
CASE("x[2,3,4] | x[33,35,37]", sp_permute(a, SP_SHAPE(2, 0, -2)), "a.permute(2, 0, -2)")
CASE("x[2,1,2,2,1,2,2,3]", sp_permute(a, SP_SHAPE(7, 0, 6, 1, 5, 2, 4, 3)), "a.permute(7, 0, 6, 1, 5, 2, 4, 3)")
CASE("x[]", sp_permute(a, SP_NO_AXES), "a.permute(())")
CASE("x[2,5] | x[2,1] | x[2,0] | ints[2,5]", sp_slice(a, 1, 1, -1), "a[:, 1:-1]")
CASE("x[4,2]", sp_slice(a, 0, -99, SP_END), "a[-99:]")
CASE("x[4,2]", sp_slice(a, 0, 3, 1), "a[3:1]")
CASE("x[4,2]", sp_slice(a, 0, 9, 12), "a[9:12]")
CASE("x[2,7] | x[3,11003]", sp_slice_step(a, -1, 1, SP_END, 3), "a[:, 1::3]")
CASE("x[5,2]", sp_slice_step(a, 0, INT64_MIN, SP_END, INT64_MAX), "a[:1]")
CASE("x[6]", sp_mul(sp_slice(a, 0, 0, 4), sp_slice(a, 0, 2, 6)), "a[:4] * a[2:]")
CASE("x[2,3] | x[0,3]", sp_select(a, 1, -1), "a[:, -1]")
CASE("x[3]", sp_select(a, 0, 1), "a[1]")
CASE("x[3,1] | x[1,2] | flags[3,1]", sp_expand(a, SP_SHAPE(2, -1, 2)), "a.expand(2, -1, 2)")
CASE("x[] | x[1]", sp_expand(a, SP_SHAPE(131, 259)), "a.expand(131, 259)")
CASE("x[1,2]", sp_expand(a, SP_SHAPE(0, 2)), "a.expand(0, 2)")
CASE("x[2,1,3] | x[2,2,1]", sp_squeeze(a, -2), "a.squeeze(-2)")
CASE("x[2,3] | x[]", sp_unsqueeze(a, -1), "a.unsqueeze(-1)")
CASE("x[2,3] | x[]", sp_unsqueeze(a, 0), "a.unsqueeze(0)")
CASE("x[2,6] | x[2,0]", product_of_parts(a, -1, 3, NULL), "a.tensor_split(3, -1)[0] * a.tensor_split(3, -1)[2]")
CASE("x[4,2]", product_of_parts(a, 0, 3, (int64_t[]){1, 0, 3}), "a[:1] * a[1:]")
REFUSED("x[2,3]", sp_reshape(a, SP_SHAPE(4, 2)), "[4, 2]")
REFUSED("x[2,3]", sp_reshape(a, SP_SHAPE(4, -1)), "[4, -1]")
REFUSED("x[2,3]", sp_reshape(a, SP_SHAPE(-1, -1)), "[-1, -1]")
REFUSED("x[2,3]", sp_reshape(a, SP_SHAPE(-2, -3)), "[-2, -3]")
REFUSED("x[0,3]", sp_reshape(a, SP_SHAPE(0, -1)), "[0, -1]")
REFUSED("x[0]", sp_reshape(a, SP_SHAPE(1LL << 32, 1LL << 32)), "reshape")
REFUSED("x[2,3]", sp_transpose(a, 0, 2), "axis 2")
REFUSED("x[2,3]", sp_transpose(a, -3, 0), "axis -3")
REFUSED("x[2,3]", sp_permute(a, SP_SHAPE(0, -2)), "permute")
REFUSED("x[2,3]", sp_permute(a, SP_SHAPE(0)), "permute")
REFUSED("x[2,3]", sp_permute(a, SP_SHAPE(0, (1LL << 32) + 1)), "permute")
REFUSED("x[2,3]", sp_slice_step(a, 0, 0, 2, 0), "step")
REFUSED("x[]", sp_slice(a, 0, 0, 1), "axis 0")
REFUSED("x[2,3]", sp_select(a, 1, 3), "select")
REFUSED("x[2,3]", sp_select(a, 1, -4), "select")
REFUSED("x[2,3]", sp_expand(a, SP_SHAPE(2, 6)), "[2, 6]")
REFUSED("x[1,3]", sp_expand(a, SP_SHAPE(3)), "[3]")
REFUSED("x[3]", sp_expand(a, SP_SHAPE(-1, 3)), "expand")
REFUSED("x[1]", sp_expand(a, SP_SHAPE(1LL << 40, 1LL << 40)), "overflow")
REFUSED("x[1,1,1,1,1,1,1,1]", sp_unsqueeze(a, 0), "axes")
REFUSED("x[2]", sp_unsqueeze(a, 2), "axis 2")
REFUSED("x[2,5]", product_of_parts(a, 1, 3, NULL), "split")
REFUSED("x[2,5]", product_of_parts(a, 1, 0, NULL), "split")
REFUSED("x[2,5]", product_of_parts(a, 1, 2, (int64_t[]){2, 2}), "split")
REFUSED("x[2,5]", product_of_parts(a, 1, 2, (int64_t[]){6, -1}), "split")
REFUSED("x[2,5]", product_of_parts(a, 1, 3, (int64_t[]){INT64_MAX, INT64_MAX, 7}), "split")

// ---- Joining ----
CASE("x[2,1] y[2,0] z[2,2] | ints32[2,1] flags[2,2] ints[2,1] | ints[2,1] y[2,2] flags[2,1] | "
     "x[131,7] y[131,259] z[131,1]",
     sp_concat(SP_TENSORS(a, b, c), -1), "torch.cat([a, b, c], -1)")
CASE("x[2,2] | x[0,2]", sp_concat(SP_TENSORS(a, a), 0), "torch.cat([a, a])")
CASE("x[2,2]", sp_concat(SP_TENSORS(a), 1), "torch.cat([a], 1)")
CASE("x[2,2] y[2,2] | x[] y[] | x[0] y[0] | flags[3] ints32[3]",
     sp_stack(SP_TENSORS(a, b), -1), "torch.stack([a, b], -1)")
CASE("x[3] y[3]", sp_stack(SP_TENSORS(a, b, a), 0), "torch.stack([a, b, a])")
REFUSED("x[2,3] y[3,3]", sp_concat(SP_TENSORS(a, b), 1), "[3, 3]")
REFUSED("x[2,3] y[3]", sp_concat(SP_TENSORS(a, b), 0), "[3]")
REFUSED("x[] y[]", sp_concat(SP_TENSORS(a, b), 0), "axis 0")
REFUSED("x[2]", sp_concat(SP_TENSORS(a, NULL), 0), "NULL")
REFUSED("", sp_concat((sp_tensors){0}, 0), "concat")
REFUSED("", sp_stack((sp_tensors){0}, 0), "stack")
REFUSED("x[2] y[3]", sp_stack(SP_TENSORS(a, b), 0), "stack")

// ---- Rearranging ----
CASE("x[2,3,2] | x[2,0] | ints32[2,3] | flags[1,3] | x[131,259]", sp_flip(a, 1), "a.flip(1)")
CASE("x[3,2] | x[]", sp_flip(a, 0), "a.flip(0)")
CASE("x[2,5] | x[2] | x[3,0] | flags[7] | x[3,11003]", sp_roll(a, 2, -1), "a.roll(2, -1)")
CASE("x[5,2]", sp_roll(a, -13, 0), "a.roll(-13, 0)")
CASE("x[7]", sp_roll(a, INT64_MIN, 0), "a.roll(-1, 0)")
CASE("x[2,3] | x[1,2,1] | x[] | x[0] | flags[2] | x[67,35]", sp_repeat(a, SP_SHAPE(2, 1, 3)), "a.repeat(2, 1, 3)")
CASE("x[2,1,2,1,1,2,1,3]", sp_repeat(a, SP_SHAPE(2, 1, 1, 2, 2, 1, 3, 2)), "a.repeat(2, 1, 1, 2, 2, 1, 3, 2)")
CASE("x[2,3]", sp_repeat(a, SP_SHAPE(0, 2)), "a.repeat(0, 2)")
CASE("x[]", sp_repeat(a, SP_NO_AXES), "a.repeat(())")
CASE("x[3,4] | x[2,3,2] | x[0,3] | special[3,3] | flags[3,3] | ints32[3,3] | x[131,259]", sp_tril(a, 0), "a.tril()")
CASE("x[4,3]", sp_tril(a, -2), "a.tril(-2)")
CASE("x[4,3]", sp_tril(a, INT64_MAX), "a + 0")
CASE("x[3,4] | flags[3,3]", sp_triu(a, 1), "a.triu(1)")
CASE("x[4,3]", sp_triu(a, INT64_MIN), "a + 0")
CASE("x[2,6] y[2,2] | x[2,6,2] y[2] | x[2,1] y[2,0] | ints[2,6] ints32[2,2] | flags[2,6] flags[] | "
     "x[131,6,37] y[131,2,37]", sp_slice_scatter(a, b, 1, 1, -1, 2),
     "a.slice_scatter(b.expand(a[:, 1:-1:2].shape), 1, 1, a.shape[1] - 1, 2)")
CASE("x[5]", sp_slice_scatter(a, sp_number(0.5), 0, -2, SP_END, 1), "torch.cat([a[:3], torch.full((2,), 0.5)])")
REFUSED("x[2,3]", sp_flip(a, 2), "flip: axis 2")
REFUSED("x[2,3]", sp_roll(a, 1, -3), "roll: axis -3")
REFUSED("x[2,3]", sp_repeat(a, SP_SHAPE(2)), "repeat: [2] has fewer")
REFUSED("x[2]", sp_repeat(a, SP_SHAPE(-1)), "[-1]")
REFUSED("x[64]", sp_repeat(a, SP_SHAPE(1LL << 58)), "overflow")
REFUSED("x[3]", sp_tril(a, 0), "tril: the input is [3]")
REFUSED("x[5] y[3]", sp_slice_scatter(a, b, 0, 0, 2, 1), "slice_scatter: [3] does not broadcast to [2]")
REFUSED("x[5] y[]", sp_slice_scatter(a, b, 0, 0, 2, 0), "slice_scatter: the step is 0")
REFUSED("x[5] y[]", sp_slice_scatter(a, b, 1, 0, 2, 1), "slice_scatter: axis 1")

#define IMAGES "x[1,4,5] | x[2,1,3,4] | x[0,2,4,4] | ints[1,3,4] | x[8,3,4] | x[3,67,131] | x[3,5,17,131]"
CASE(IMAGES " | x[0,0] | flags[2,2]", sp_pad(a, SP_SHAPE(2, 3, 0, 1), SP_PAD_CONSTANT, 1), "F.pad(a, (2, 3, 0, 1), value=1)")
CASE(IMAGES, sp_pad(a, SP_SHAPE(2, 3, 1, 2), SP_PAD_REFLECT, 0), "F.pad(a, (2, 3, 1, 2), 'reflect')")
CASE(IMAGES, sp_pad(a, SP_SHAPE(7, 1, 0, 2), SP_PAD_REPLICATE, 0), "F.pad(a, (7, 1, 0, 2), 'replicate')")
CASE(IMAGES, sp_pad(a, SP_SHAPE(4, 1, 2, 0), SP_PAD_CIRCULAR, 0), "F.pad(a, (4, 1, 2, 0), 'circular')")
CASE("x[1,4,5] | x[9,4,5]", sp_pad(a, SP_SHAPE(-2, 3, 1, -4), SP_PAD_CONSTANT, -0.5), "F.pad(a, (-2, 3, 1, -4), value=-0.5)")
CASE("x[1,4,5] | x[9,4,5]", sp_pad(a, SP_SHAPE(-3, 3, 2, -1), SP_PAD_REFLECT, 0), "F.pad(a, (-3, 3, 2, -1), 'reflect')")
CASE("x[1,4,5] | x[9,4,5]", sp_pad(a, SP_SHAPE(-3, 3, 2, -1), SP_PAD_REPLICATE, 0), "F.pad(a, (-3, 3, 2, -1), 'replicate')")
CASE("x[1,4,5] | x[9,4,5]", sp_pad(a, SP_SHAPE(-2, 2, 2, -1), SP_PAD_CIRCULAR, 0), "F.pad(a, (-2, 2, 2, -1), 'circular')")
CASE("x[2,3,6,8]", sp_pad(sp_avg_pool(a, 2), SP_SHAPE(2, -1, 1, 2), SP_PAD_REFLECT, 0),
     "F.pad(F.avg_pool2d(a, 2), (2, -1, 1, 2), 'reflect')")
CASE("x[2,3] | x[]", sp_pad(a, SP_NO_AXES, SP_PAD_REFLECT, 0), "a + 0")
REFUSED("x[2,3]", sp_pad(a, SP_SHAPE(1, 1, 1), SP_PAD_CONSTANT, 0), "pad: 3 amounts")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(1, 1, 1, 1), SP_PAD_CONSTANT, 0), "pad: 4 amounts")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(-2, -2), SP_PAD_CONSTANT, 0), "pad: [-2, -2] crops more than [3] has")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(INT64_MAX, 1), SP_PAD_CONSTANT, 0), "overflow")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(0, 3), SP_PAD_REFLECT, 0), "pad: an axis of 3 is too short")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(4, 0), SP_PAD_CIRCULAR, 0), "pad: an axis of 3 is too short")
REFUSED("x[0]", sp_pad(a, SP_SHAPE(1, 0), SP_PAD_REPLICATE, 0), "pad: an axis of 0 is too short")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(1, 0), SP_PAD_REFLECT, 1), "pad: the value is 1")
REFUSED("x[3]", sp_pad(a, SP_SHAPE(1, 0), (sp_pad_mode)4, 0), "sp_pad_mode")

// ---- Pointwise ----
CASE(BINARY " | flags[4] flags[4,1] | flags[3] ints32[3]", sp_add(a, b), "a + b")
CASE(BINARY, sp_sub(a, b), "a - b")
CASE(BINARY " | flags[4] flags[4,1] | flags[3] y[3]", sp_mul(a, b), "a * b")
CASE(BINARY " | ints[6] ints[6,1]", sp_div(a, b), "a / b")
CASE(BINARY, sp_floor_div(a, b), "torch.div(a, b, rounding_mode='floor')")
CASE(BINARY, sp_remainder(a, b), "a % b")
CASE("ints[6] | ints32[6]", sp_floor_div(a, sp_integer(0)), "a * 0")
CASE("ints[6] | ints32[6]", sp_remainder(a, sp_integer(0)), "a * 0")
CASE(PAIRS("positive", "y") " | special[8,1] special[8] | ints[6,1] index[3] | ints[6,1] divisors[4]",
     sp_pow(a, b), "a ** b")
CASE(UNARY("x"), sp_pow(a, sp_integer(2)), "a ** 2")
CASE(UNARY("x"), sp_pow(a, sp_integer(3)), "a ** 3")
CASE("x[5] | index[3]", sp_pow(sp_number(2), a), "2.0 ** a")
CASE(COMPARED, sp_minimum(a, b), "torch.minimum(a, b)")
CASE(COMPARED, sp_maximum(a, b), "torch.maximum(a, b)")
CASE(UNARY("x") " | ties[6]", sp_clamp(a, -1, 1), "a.clamp(-1, 1)")
CASE("x[6] | ints[6] | special[8]", sp_clamp(a, -0.5, INFINITY), "a.clamp(min=-0.5)")
CASE("x[6] | ints[6] | special[8]", sp_clamp(a, -INFINITY, 0), "a.clamp(max=0)")
CASE("x[6] | ints[6]", sp_clamp(a, -INFINITY, INFINITY), "a + 0")
CASE("flags[2,3] x[2,3] y[2,3] | flags[2,1,1] x[3] y[2,1] | flags[] x[] y[] | flags[0] x[] y[1] | "
     "flags[131,259] x[259] y[131,1] | "
     "flags[8] special[8] y[8] | flags[3] ints32[3] y[3] | flags[3] ints32[3] ints[3] | flags[4] flags[4,1] flags[]",
     sp_where(a, b, c), "torch.where(a, b, c)")
CASE("flags[6] x[6]", sp_where(a, b, sp_number(-INFINITY)), "torch.where(a, b, -inf)")
CASE("flags[6]", sp_where(a, sp_number(0.5), sp_integer(2)), "torch.where(a, 0.5, 2)")
CASE("flags[6] ints32[6]", sp_where(a, sp_integer(-100), b), "torch.where(a, -100, b)")
CASE("x[2,3] y[2,3] z[2,3] | x[3] y[2,1] z[] | x[] y[] z[0] | ints[3] y[3] z[3] | x[131,259] y[259] z[131,1]",
     sp_lerp(a, b, c), "real(a).lerp(b, c)")
CASE("x[5] y[5]", sp_lerp(a, b, sp_number(0.999)), "a.lerp(b, 0.999)")
CASE("x[3]", sp_mul(a, sp_add(a, a)), "a * (a + a)")
REFUSED("x[4,3] y[4]", sp_add(a, b), "[4, 3]")
REFUSED("x[0] y[2]", sp_mul(a, b), "[0]")
REFUSED("flags[2]", sp_sub(a, a), "bool")
REFUSED("x[2]", sp_clamp(a, NAN, 1), "NaN")
REFUSED("x[2]", sp_sub(a, NULL), "NULL")
REFUSED("x[2] y[2] z[2]", sp_where(a, b, c), "bool")
REFUSED("flags[3] y[2] z[2]", sp_where(a, b, c), "[3]")

// Numbers and tensors without axes widen nothing of their own kind.
CASE(UNARY("x") " | flags[3]", sp_add_scalar(a, 0.3), "a + 0.3")
CASE(UNARY("x") " | flags[3]", sp_mul_scalar(a, -0.3), "a * -0.3")
CASE("x[3] | x[] | ints32[3] | ints32[] | flags[3]", sp_add(a, sp_integer(2)), "a + 2")
CASE("x[3] | x[] | ints32[3]", sp_sub(sp_number(0.3), a), "0.3 - a")
CASE("x[3] | ints32[3]", sp_div(sp_integer(3), a), "3 / a")
CASE("x[3] | ints[6]", sp_floor_div(a, sp_integer(-2)), "torch.div(a, -2, rounding_mode='floor')")
CASE("x[3] | ints[6]", sp_gt(a, sp_number(2.5)), "a > 2.5")
CASE("ints32[6]", sp_lt(a, sp_integer(1LL << 32)), "a.long() < 2 ** 32")
ROUNDED("x[3] y[3] | x[3] y[] | x[] y[] | x[] ints[3]", sp_mul(sp_cast(a, SP_BF16), b), "a.bfloat16() * b")
ROUNDED("x[3] y[3] | x[] y[3] | x[] ints32[3]", sp_add(sp_cast(a, SP_F64), b), "a.double() + b")

CASE(UNARY("x"), sp_neg(a), "-a")
CASE(UNARY("x"), sp_abs(a), "a.abs()")
CASE(UNARY("x") " | flags[3] | wide[10]", sp_exp(a), "a.exp()")
CASE("moderate[8]", sp_log(sp_exp(a)), "a.exp().log()")
CASE(UNARY("positive") " | flags[3] | wide[10]", sp_log(a), "a.log()")
CASE(UNARY("positive") " | wide[10]", sp_sqrt(a), "a.sqrt()")
CASE(UNARY("x") " | wide[10]", sp_sin(a), "a.sin()")
CASE(UNARY("x") " | wide[10]", sp_cos(a), "a.cos()")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_tanh(a), "a.tanh()")
CASE(UNARY("x") " | wide[10]", sp_sigmoid(a), "a.sigmoid()")
CASE(UNARY("x"), sp_relu(a), "a.relu()")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_silu(a), "F.silu(real(a))")
CASE(PAIRS("x", "y") " | wide[10] y[10]", sp_swiglu(a, b), "F.silu(a) * b")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_gelu(a), "F.gelu(real(a))")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_gelu_tanh(a), "F.gelu(real(a), approximate='tanh')")
CASE(UNARY("positive") " | wide[10]", sp_rsqrt(a), "a.rsqrt()")
CASE(UNARY("positive") " | wide[10] | tiny[4] | ties[4]", sp_log1p(a), "a.log1p()")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_expm1(a), "a.expm1()")
CASE(UNARY("x") " | wide[10] | tiny[4]", sp_erf(a), "a.erf()")
CASE(UNARY("x") " | wide[10] | moderate[8]", sp_softplus(a), "F.softplus(real(a))")
CASE(UNARY("x"), sp_leaky_relu(a, 0.2), "F.leaky_relu(real(a), 0.2)")
CASE(UNARY("x") " | wide[10]", sp_floor(a), "a.floor()")
CASE(UNARY("x") " | wide[10]", sp_round(a), "a.round()")
CASE(UNARY("x") " | flags[3]", sp_sign(a), "a.sign()")

CASE(UNARY("x"), sp_isnan(a), "a.isnan()")
CASE(COMPARED, sp_eq(a, b), "a == b")
CASE(COMPARED, sp_ne(a, b), "a != b")
CASE(COMPARED, sp_lt(a, b), "a < b")
CASE(COMPARED, sp_le(a, b), "a <= b")
CASE(COMPARED, sp_gt(a, b), "a > b")
CASE(COMPARED, sp_ge(a, b), "a >= b")
CASE(COMPARED, sp_logical_and(a, b), "a.logical_and(b)")
CASE(COMPARED, sp_logical_or(a, b), "a.logical_or(b)")
CASE(UNARY("ties") " | flags[3]", sp_logical_not(a), "a.logical_not()")

// ---- Reductions ----
CASE(REDUCED " | " EMPTY, sp_sum(a, 0), "a.sum(0)")
CASE(REDUCED " | " EMPTY, sp_sum(a, -2), "a.sum(-2)")
CASE(REDUCED " | " EMPTY " | ones[2,4096] | x[]", sp_sum(a, -1), "a.sum(-1)")
CASE("x[2,3] | x[] | x[0,2] | flags[3,11003] | ints32[5] | positive[3,11003]", sp_sum(a, SP_ALL_AXES), "a.sum()")
CASE(REDUCED " | " EMPTY, sp_mean(a, 1), "real(a).mean(1)")
CASE("x[2,3] | x[] | x[0,2] | flags[7] | positive[3,11003]", sp_mean(a, SP_ALL_AXES), "real(a).mean()")
CASE(REDUCED " | x[0,2,3]", sp_max(a, 1), "a.max(1).values")
CASE(REDUCED " | x[]", sp_max(a, -1), "a.max(-1).values")
CASE(REDUCED " | x[] | masked[3]", sp_max(a, SP_ALL_AXES), "a.flatten().max(0).values")
CASE(REDUCED, sp_min(a, 0), "a.min(0).values")
CASE(REDUCED, sp_min(a, SP_ALL_AXES), "a.flatten().min(0).values")
CASE(REDUCED " | masked[1,3,3] | x[]", sp_argmax(a, -1), "a.max(-1).indices")
CASE(REDUCED " | x[]", sp_argmax(a, SP_ALL_AXES), "a.flatten().max(0).indices")
CASE(REDUCED, sp_argmin(a, 1), "a.min(1).indices")
CASE(REDUCED " | " EMPTY " | index[2,1,3]", sp_any(a, 1), "a.any(1)")
CASE(REDUCED " | " EMPTY, sp_all(a, -1), "a.all(-1)")
CASE("flags[3] | index[1] | flags[0] | x[]", sp_any(a, SP_ALL_AXES), "a.any()")
CASE("flags[3] | ones[3,11003] | flags[0] | x[]", sp_all(a, SP_ALL_AXES), "a.all()")
CASE("x[3,1]", sp_sum(sp_expand(a, SP_SHAPE(2, 3, 4)), -1), "a.expand(2, 3, 4).sum(-1)")
CASE("x[3,4]", sp_argmax(sp_transpose(a, 0, 1), SP_ALL_AXES), "a.T.argmax()")
REFUSED("x[2,3]", sp_sum(a, 2), "axis 2")
REFUSED("x[]", sp_mean(a, 1), "axis 1")
REFUSED("x[2,0]", sp_max(a, 1), "max")
REFUSED("x[2,0]", sp_min(a, SP_ALL_AXES), "min")
REFUSED("x[2,0]", sp_argmax(a, -1), "argmax")

#define SPREAD "x[2,3,4] | ties[2,3,4] | ones[2,2,2] | ints[2,3,2] | x[2,5003,3] | x[3,2,5003] | x[1031,9,5] | x[0,2,3]"
CASE(SPREAD " | offset[1,4,1] | x[2,1,2] | x[2,0,2]", sp_var(a, 1), "real(a).var(1)")
CASE("nans[4,3] | special[8,1]", sp_var(sp_detach(a), 1), "a.detach().var(1)")
CASE(SPREAD " | x[40001]", sp_std(a, -1), "real(a).std(-1)")
CASE("x[2,3] | x[] | x[0] | x[3,11003]", sp_var(a, SP_ALL_AXES), "a.var()")
CASE(SPREAD " | x[1,1,1]", sp_var_with(a, (sp_var_options){SP_SHAPE(0, -1), true, 0}),
     "real(a).var((0, -1), correction=0, keepdim=True)")
CASE("x[2,3,4]", sp_std_with(a, (sp_var_options){SP_SHAPE(2, 1), false, 2.5}), "a.std((2, 1), correction=2.5)")
CASE(SPREAD " | ties[1,1,7] | x[2,0,2] | nans[1,2,3]", sp_norm(a, 1), "real(a).norm(dim=1)")
CASE("x[2,3] | x[] | x[0] | x[3,11003]", sp_norm(a, SP_ALL_AXES), "a.norm()")
CASE(ROWS " | masked[3,3] | nans[4,3] | ints[2,3] | x[]", sp_logsumexp(a, -1), "a.logsumexp(-1)")
CASE(ROWS, sp_logsumexp(a, 0), "a.logsumexp(0)")
CASE("x[2,3] | x[0]", sp_logsumexp(a, SP_ALL_AXES), "a.flatten().logsumexp(0)")
CASE(REDUCED " | " EMPTY, sp_cumsum(a, 1), "a.cumsum(1)")
CASE(REDUCED " | x[] | ones[2,4096] | positive[40001]", sp_cumsum(a, -1), "a.cumsum(-1)")
CASE("x[3,2] | x[131,259] | x[20001,2]", sp_cumsum(a, 0), "a.cumsum(0)")
CASE("x[2,3]", sp_cumsum(a, SP_ALL_AXES), "a.flatten().cumsum(0).view(2, 3)")
CASE(REDUCED " | " EMPTY, sp_reduce(a, sp_sum, SP_SHAPE(-1, 0), false), "a.sum((-1, 0))")
CASE("x[2,3,2,2] | x[2,0,2,2] | ints[2,2,1,3] | x[5,17,9,31]", sp_reduce(a, sp_mean, SP_SHAPE(0, 2, 3), true),
     "real(a).mean((0, 2, 3), keepdim=True)")
CASE("x[2,3,4] | x[2,3,4,2]", sp_reduce(a, sp_max, SP_SHAPE(1, 2), true), "a.amax((1, 2), keepdim=True)")
CASE("x[2,3,2,2,2]", sp_reduce(a, sp_logsumexp, SP_SHAPE(3, 1), false), "a.logsumexp((3, 1))")
CASE("x[2,3] | x[]", sp_reduce(a, sp_argmax, SP_SHAPE(-1), true), "a.argmax(-1, keepdim=True)")
CASE("x[2,3] | x[]", sp_reduce(a, sp_norm, SP_SHAPE(SP_ALL_AXES), true), "a.norm().view([1] * a.ndim)")
REFUSED("x[2,3]", sp_var(a, 2), "var: axis 2")
REFUSED("x[2,3]", sp_std_with(a, (sp_var_options){SP_SHAPE(0), false, NAN}), "std: the correction")
REFUSED("x[2,3]", sp_norm(a, -3), "norm: axis -3")
REFUSED("x[2,3]", sp_logsumexp(a, 2), "logsumexp: axis 2")
REFUSED("x[2,3]", sp_cumsum(a, 2), "cumsum: axis 2")
REFUSED("x[2,3]", sp_reduce(a, sp_sum, SP_SHAPE(1, -1), false), "reduce: [1, -1] names an axis twice")
REFUSED("x[2,3]", sp_reduce(a, sp_sum, SP_SHAPE(0, (1LL << 32) + 1), false), "reduce: axis")
REFUSED("x[2,3]", sp_reduce(a, sp_sum, SP_NO_AXES, false), "reduce: 0 axes")

// ---- Sorting ----
CASE(REDUCED " | " EMPTY " | special[1,8,1]", sp_argsort(a, 1, false), "a.argsort(dim=1, stable=True)")
CASE(REDUCED " | special[8] | x[]", sp_argsort(a, -1, true), "a.argsort(dim=-1, stable=True, descending=True)")
CASE("x[2,5] | ties[2,6] | special[8] | ints[2,6] | x[0,3] | x[3,5003] | x[1031,9]",
     sp_topk(a, 3, -1, NULL), "top(a, 3, -1)[0]")
CASE("x[5,2] | ties[6,2] | special[8] | ints32[6] | x[5003,3]", topk_indices(a, 5, 0), "top(a, 5, 0)[1]")
CASE("x[2,5] | x[2,0]", sp_topk(a, 0, 1, NULL), "top(a, 0, 1)[0]")
REFUSED("x[2,5]", sp_topk(a, 6, 1, NULL), "topk")
REFUSED("x[2,5]", sp_topk(a, -1, 1, NULL), "topk")
REFUSED("x[2,5]", sp_argsort(a, 2, false), "axis 2")

// ---- Indexing: the index patterns hold 0, 1 and 2, with repeats ----
CASE("x[2,3] index[2,5] | x[3,4] index32[2,2] | flags[2,3] index[2,2] | ints[2,3] index[2,2] | x[2,3] index[2,0] | "
     "x[2,3,2] index[2,4,1] | x[1031,3] index[1031,33]", sp_gather(a, 1, b), "a.gather(1, b.long())")
CASE("x[3,2] index[4,2] | x[3] index[5] | x[3,259] index[37,259]", sp_gather(a, 0, b), "a.gather(0, b)")
CASE("x[2,3] index[2,4] y[2,4] | x[3,3] index32[2,4] y[4] | x[2,3] index[2,4] y[] | ints[2,3] index[2,4] ints[2,4] | "
     "ints32[2,3] index[2,4] ints32[2,4] | x[2,3] index[2,0] y[2,0] | x[1031,3] index[1031,33] y[1031,33]",
     sp_scatter_add(a, -1, b, c), "a.scatter_add(-1, b.long(), c.expand(b.shape))")
CASE("x[3] index[3001] ones[3001] | x[3,2] index[4,2] y[4,2]",
     sp_scatter_add(a, 0, b, c), "wide(a).scatter_add(0, b, wide(c)).to(a.dtype)")
CASE("ints[3] index[7]", sp_scatter_add(a, 0, b, sp_integer(1)), "a + b.bincount()")
CASE("x[2,3] index[4] | x[2,3,2] index32[2,2] | x[2,3] index[] | x[2,3] index[0] | x[0,3] index[2] | "
     "flags[2,3] index[2] | "
     "x[131,3,17] index[29]", sp_index_select(a, 1, b), "a[:, b.long()]")
CASE("x[3,2] index[2,3] | x[4,2] index32[] | x[3,0] index[2] | x[3,2] index[0,2] | x[5,67] index[3,331]",
     sp_apply_embedding(a, b), "F.embedding(b, a)")
REFUSED("x[2,2] index[2,3]", sp_gather(a, 1, b), "index 2")
REFUSED("x[2,9] ints[2,3]", sp_gather(a, 1, b), "index -")
REFUSED("x[2,0] index[2,1]", sp_gather(a, 1, b), "index ")
REFUSED("x[2,3] index[3,3]", sp_gather(a, 1, b), "[3, 3]")
REFUSED("x[2,3] index[3]", sp_gather(a, 1, b), "[3]")
REFUSED("x[2,3] y[2,3]", sp_gather(a, 1, b), "i64")
REFUSED("x[2] index[3] y[3]", sp_scatter_add(a, 0, b, c), "index 2")
REFUSED("x[3] index[3] y[2]", sp_scatter_add(a, 0, b, c), "[2]")
REFUSED("x[2,5] index[3]", sp_index_select(a, 0, b), "index 2")
REFUSED("x[3,5] flags[3]", sp_index_select(a, 0, b), "bool")
REFUSED("x[3,1,1,1,1] index[1,1,1,1,1]", sp_index_select(a, 0, b), "axes")
REFUSED("x[2,4] index32[3]", sp_apply_embedding(a, b), "index 2")
REFUSED("x[3] index[3]", sp_apply_embedding(a, b), "[3]")

// ---- Matrix products ----
CASE("x[2,3] y[3,2] | x[3] y[3] | x[3] y[3,2] | x[2,3] y[3] | x[3] y[2,3,2] | x[2,2,3] y[3] | x[2,2,3] y[3,2] | "
     "x[2,3] y[2,3,2] | "
     "x[2,1,2,3] y[3,3,1] | x[2,1] y[1,3] | x[2,0] y[0,3] | x[0,3] y[3,2] | x[2,3] y[3,0] | x[0,2,3] y[3,2] | "
     "x[0] y[0] | "
     "nans[4,3] y[3,2] | x[37,129] y[129,53] | x[130,517] y[517,131] | x[3,5,17,33] y[5,33,19] | x[1,300] y[300,301] | "
     "x[1,2,1,2,1,2,2,3] y[2,1,2,1,2,1,3,2]", sp_matmul(a, b), "a @ b")
CASE("x[3,2] y[4,3] | x[65,33] y[47,65]", sp_matmul(sp_transpose(a, 0, 1), sp_transpose(b, 0, 1)), "a.T @ b.T")
CASE("x[1,3] y[3,1]", sp_matmul(sp_expand(a, SP_SHAPE(2, 3)), sp_expand(b, SP_SHAPE(3, 4))),
     "a.expand(2, 3) @ b.expand(3, 4)")
CASE("x[3,3]", sp_matmul(a, a), "a @ a")
CASE("x[66000,1,2] y[66000,2,1]", sp_matmul(a, b), "torch.bmm(a, b)")
ROUNDED("x[2,3] y[3,2]", sp_matmul(sp_cast(a, SP_BF16), b), "a @ b")
REFUSED("x[3,4] y[5,2]", sp_matmul(a, b), "matmul: [3, 4] x [5, 2]: inner sizes differ")
REFUSED("x[2,3,4] y[3,4,2]", sp_matmul(a, b), "[2, 3, 4]")
REFUSED("x[] y[1]", sp_matmul(a, b), "[]")
REFUSED("ints[2,2] ints[2,2]", sp_matmul(a, b), "float")

// ---- What the layers compute ----
CASE("x[2,3] y[2,3] z[2] | x[3] y[2,3] z[2] | x[2,2,3] y[1,3] z[1] | x[0,3] y[2,3] z[2] | x[2,0] y[3,0] z[3] | "
     "x[2,3] y[0,3] z[0] | "
     "x[3,43,65] y[67,65] z[67] | x[2,32,64] y[128,64] z[128]", sp_apply_linear(a, b, c), "F.linear(a, b, c)")
CASE("x[2,3] y[4,3]", sp_apply_linear(a, b, NULL), "F.linear(a, b)")
CASE("x[2,3,3] y[3,3] z[3]", sp_apply_linear(sp_apply_linear(sp_transpose(a, 0, 1), b, c), b, c),
     "F.linear(F.linear(a.transpose(0, 1), b, c), b, c)")
CASE("x[2,5] y[5] z[5] | x[4] y[4] z[4] | x[2,2,3] y[3] z[3] | x[0,3] y[3] z[3] | x[2,0] y[0] z[0] | "
     "nans[4,3] y[3] z[3] | "
     "x[3,5003] y[5003] z[5003] | x[1031,33] y[33] z[33] | x[131,768] y[768] z[768]",
     sp_apply_layer_norm(a, b, c, 1e-5), "F.layer_norm(a, b.shape, b, c, 1e-5)")
CASE("x[2,5] | ones[2,4] | offset[4]", sp_apply_layer_norm(a, NULL, NULL, 0.01),
     "F.layer_norm(a, a.shape[-1:], eps=0.01)")
CASE("x[2,5] y[5]", sp_apply_layer_norm(a, b, NULL, 1e-5), "F.layer_norm(a, b.shape, b)")
CASE("x[2,5] y[5]", sp_apply_layer_norm(a, NULL, b, 1e-5), "F.layer_norm(a, b.shape) + b")
CASE("x[2,5] y[5] | x[4] y[4] | x[0,3] y[3] | x[3,5003] y[5003] | x[1031,33] y[33]",
     sp_apply_rms_norm(a, b, 1e-6), "F.rms_norm(a, b.shape, b, 1e-6)")
CASE("x[2,5]", sp_apply_rms_norm(a, NULL, 0.5), "F.rms_norm(a, (5,), eps=0.5)")
CASE(ROWS " | masked[3,3]", sp_softmax(a, -1), "safe_softmax(a, -1)")
CASE(ROWS " | x[]", sp_softmax(a, 0), "a.softmax(0)")
CASE("nans[4,3]", sp_softmax(a, 1), "a.softmax(1)")
CASE(ROWS " | nans[4,3]", sp_log_softmax(a, 1), "a.log_softmax(1)")
CASE("masked[3,3]", sp_log_softmax(sp_detach(a), 1), "safe_softmax(a, 1).log().detach()")
CASE("x[3,4] | x[2,2,7] | x[0,4] | x[2,3,131,37]", sp_rotary(a, 4, 0, 10000), "rotary(a, 4, 0, 10000)")
CASE("x[2,8] | x[131,9]", sp_rotary(a, 8, 131000, 500), "rotary(a, 8, 131000, 500)")
CASE("x[3,2]", sp_rotary(a, 2, -2, 100), "rotary(a, 2, -2, 100)")
CASE("x[2,3]", sp_rotary(a, 0, 5, 100), "a + 0")
REFUSED("x[2,3] y[2,4]", sp_apply_linear(a, b, NULL), "[2, 4]")
REFUSED("x[2,3] y[3]", sp_apply_linear(a, b, NULL), "[3]")
REFUSED("x[] y[1,1]", sp_apply_linear(a, b, NULL), "[]")
REFUSED("x[2,3] y[2,3] z[1]", sp_apply_linear(a, b, c), "[1]")
REFUSED("x[2,3] ints[2,3]", sp_apply_linear(a, b, NULL), "i64")
REFUSED("x[2,3] y[2]", sp_apply_layer_norm(a, b, NULL, 1e-5), "[2]")
REFUSED("x[2,3] y[1,3]", sp_apply_layer_norm(a, NULL, b, 1e-5), "[1, 3]")
REFUSED("x[]", sp_apply_layer_norm(a, NULL, NULL, 1e-5), "layer_norm")
REFUSED("x[3]", sp_apply_layer_norm(a, NULL, NULL, -1), "eps")
REFUSED("x[3]", sp_apply_rms_norm(a, NULL, NAN), "eps")
REFUSED("ints[3]", sp_apply_rms_norm(a, NULL, 1e-5), "i64")
REFUSED("x[2,3]", sp_softmax(a, 2), "axis 2")
REFUSED("ints[2,3]", sp_log_softmax(a, 1), "i64")
REFUSED("x[2,4]", sp_rotary(a, 3, 0, 100), "width")
REFUSED("x[2,4]", sp_rotary(a, 6, 0, 100), "width")
REFUSED("x[2,4]", sp_rotary(a, 4, 0, 0), "base")
REFUSED("x[4]", sp_rotary(a, 4, 0, 100), "[4]")

// ---- Losses ----
CASE("x[2,3] y[2,3] | x[] y[] | x[0] y[0] | x[3] ints[3] | x[3,11003] y[3,11003]",
     sp_mse(a, b), "((wide(a) - b) ** 2).mean()")
CASE("x[4,3] index[4] | x[2,3,3] targets[2,3] | x[3] index32[] | x[1,3] targets[1] | x[0,3] index[0] | "
     "wide[4,5] index[4] | "
     "x[3,5003] index[3] | x[1031,9] targets[1031]", sp_cross_entropy(a, b),
     "F.cross_entropy(wide(a).reshape(-1, a.shape[-1]), b.flatten().long())")
CASE("masked[3,3] targets[3]", sp_cross_entropy(a, b), "F.cross_entropy(wide(a[1:]), b[1:])")

#define LOSSES(p) "x[2,3] " p "[2,3] | x[] " p "[] | x[0] " p "[0] | x[3] flags[3] | x[3,11003] " p "[3,11003]"
CASE(LOSSES("y"), sp_mse_loss(a, b, SP_REDUCE_NONE), "(wide(a) - wide(b)) ** 2")
CASE(LOSSES("y"), sp_mse_loss(a, b, SP_REDUCE_SUM), "((wide(a) - wide(b)) ** 2).sum()")
CASE(LOSSES("y") " | ties[7] ones[7]", sp_l1_loss(a, b, SP_REDUCE_MEAN), "F.l1_loss(wide(a), like(a, b))")
CASE("x[2,3] y[2,3]", sp_l1_loss(a, b, SP_REDUCE_NONE), "F.l1_loss(wide(a), wide(b), reduction='none')")
CASE(LOSSES("y") " | ties[7] ones[7]", sp_huber_loss(a, b, 0.75, SP_REDUCE_MEAN),
     "F.huber_loss(wide(a), like(a, b), delta=0.75)")
CASE("wide[10] y[10] | special[8] y[8]", sp_huber_loss(a, b, 2, SP_REDUCE_NONE),
     "F.huber_loss(wide(a), wide(b), reduction='none', delta=2)")
CASE(LOSSES("shares"), sp_bce_with_logits(a, b, SP_REDUCE_MEAN),
     "F.binary_cross_entropy_with_logits(wide(a), like(a, b))")
CASE("wide[10] shares[10] | ties[7] shares[7]", sp_bce_with_logits(a, b, SP_REDUCE_NONE),
     "F.binary_cross_entropy_with_logits(wide(a), wide(b), reduction='none')")
CASE("x[2,3]", sp_bce_with_logits(a, sp_number(1), SP_REDUCE_SUM), "F.softplus(-wide(a)).sum()")

#define CLASSES "x[4,3] index[4] weights[3] | x[2,3,3] targets[2,3] weights[3] | x[3] index32[] weights[3] | " \
                "x[1,3] targets[1] weights[3] | x[0,3] index[0] weights[3] | wide[4,5] index[4] weights[5] | " \
                "x[3,5003] index[3] weights[5003] | x[1031,9] targets[1031] weights[9]"
#define SHARES "x[2,3,4] shares[2,3,4] weights[4] | x[3] shares[3] weights[3] | x[0,3] shares[0,3] weights[3] | " \
               "wide[2,5] shares[2,5] weights[5] | x[1031,9] shares[1031,9] weights[9]"
#define CROSS_ENTROPY(...) sp_cross_entropy_with(a, b, (sp_cross_entropy_options){__VA_ARGS__})
CASE(CLASSES " | " SHARES, CROSS_ENTROPY(c, 0.1, SP_REDUCE_MEAN), "cross_entropy(a, b, c, 0.1, 'mean')")
CASE(CLASSES " | " SHARES, CROSS_ENTROPY(NULL, 0, SP_REDUCE_NONE), "cross_entropy(a, b, None, 0, 'none')")
CASE("x[5,3] targets[5] weights[3] | x[2,3] shares[2,3] weights[3]", CROSS_ENTROPY(c, 0, SP_REDUCE_SUM),
     "cross_entropy(a, b, c, 0, 'sum')")
CASE("x[5,3] targets[5] | x[2,3] shares[2,3]", CROSS_ENTROPY(NULL, 1, SP_REDUCE_MEAN),
     "cross_entropy(a, b, None, 1, 'mean')")
CASE("x[2,3] shares[2,3]", sp_cross_entropy(a, b), "F.cross_entropy(wide(a), wide(b))")
CASE("masked[3,3] targets[3]", CROSS_ENTROPY(NULL, 0, SP_REDUCE_SUM), "cross_entropy(a[1:], b[1:], None, 0, 'sum')")
REFUSED("x[3,1] y[3]", sp_l1_loss(a, b, SP_REDUCE_MEAN), "l1_loss: a prediction of [3, 1]")
REFUSED("x[3] y[3]", sp_huber_loss(a, b, 0, SP_REDUCE_MEAN), "huber_loss: delta is 0")
REFUSED("ints[3] y[3]", sp_bce_with_logits(a, b, SP_REDUCE_MEAN), "bce_with_logits: the logits")
REFUSED("x[3] y[3]", sp_mse_loss(a, b, (sp_reduction)3), "sp_reduction")
REFUSED("x[3,2] index[3]", CROSS_ENTROPY(NULL, 0.1, SP_REDUCE_NONE), "index 2")
REFUSED("x[3,3] index[3]", CROSS_ENTROPY(NULL, 1.5, SP_REDUCE_MEAN), "cross_entropy: label_smoothing is 1.5")
REFUSED("x[3,3] index[3] y[2]", CROSS_ENTROPY(c, 0, SP_REDUCE_MEAN), "cross_entropy: the weight")
REFUSED("x[3,3] flags[3]", CROSS_ENTROPY(NULL, 0, SP_REDUCE_SUM), "cross_entropy: the indices are bool")
REFUSED("x[3,1] y[3]", sp_mse(a, b), "[3, 1]")
REFUSED("x[3,2] index[3]", sp_cross_entropy(a, b), "index 2")
REFUSED("x[1,9] ints[1]", sp_cross_entropy(a, b), "index -7")
REFUSED("x[3,4] index[4]", sp_cross_entropy(a, b), "[4]")
REFUSED("x[3,4] y[3]", sp_cross_entropy(a, b), "i64")
REFUSED("x[] index[]", sp_cross_entropy(a, b), "[]")
