// A Vector is four floats where the arrays allow it, and else one.
#if VECTORS
alias Vector = vec4f;
const VECTOR = 4u;
fn as_vector(v: vec4f) -> Vector { return v; }
fn sum_of(v: Vector) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn max_of(v: Vector) -> f32 { return max(max(v.x, v.y), max(v.z, v.w)); }
#else
alias Vector = f32;
const VECTOR = 1u;
fn as_vector(v: vec4f) -> Vector { return v.x; }
fn sum_of(v: Vector) -> f32 { return v; }
fn max_of(v: Vector) -> f32 { return v; }
#endif

// WGSL lets compilers reorder sums and products, but not through this.
fn rounded(v: Vector) -> Vector {
    let x = vec4f(v);
    return as_vector(vec4f(rounded_here(x.x), rounded_here(x.y), rounded_here(x.z), rounded_here(x.w)));
}
