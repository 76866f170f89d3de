// Reads a product's factors in blocks of 4 x 4, with zeros past their edges. A block is four runs of memory, which go
// along k or across it.

fn run_of_a(batch: u32, run: u32, first: u32, end: u32) -> vec4f {
    var four = vec4f();
#if PATCHES
#if A_VECTORS
    if (first < end) { four = patch_element(batch, run, first); }
#else
#unroll i 4
    if (first + i < end) { four[i] = patch_element(batch, run, first + i); }
#end
#endif
#else
    let at = batch * p.a_strides.x + run * p.a_strides.y + first;
#if A_VECTORS
    if (first < end) { four = a[at / 4u]; }
#else
#unroll i 4
    if (first + i < end) { four[i] = a[at + i]; }
#end
#endif
#endif
    return four;
}

fn run_of_b(batch: u32, run: u32, first: u32, end: u32) -> vec4f {
    var four = vec4f();
    let at = batch * p.b_strides.x + run * p.b_strides.y + first;
#if B_VECTORS
    if (first < end) { four = b[at / 4u]; }
#else
#unroll i 4
    if (first + i < end) { four[i] = b[at + i]; }
#end
#endif
    return four;
}

// `corner` and `ends` are (row or column, k).
fn block_of_a(batch: u32, corner: vec2u, ends: vec2u) -> mat4x4f {
    let at = select(corner.yx, corner, A_ALONG_K);
    let end = select(ends.yx, ends, A_ALONG_K);
    var runs: mat4x4f;
#unroll i 4
    runs[i] = run_of_a(batch, at.x + i, at.y, select(0u, end.y, at.x + i < end.x));
#end
    return runs;
}

fn block_of_b(batch: u32, corner: vec2u, ends: vec2u) -> mat4x4f {
    let at = select(corner.yx, corner, B_ALONG_K);
    let end = select(ends.yx, ends, B_ALONG_K);
    var runs: mat4x4f;
#unroll i 4
    runs[i] = run_of_b(batch, at.x + i, at.y, select(0u, end.y, at.x + i < end.x));
#end
    return runs;
}

// A vector for each k.
fn by_k(runs: mat4x4f, along_k: bool) -> mat4x4f {
    if (along_k) { return transpose(runs); }
    return runs;
}
