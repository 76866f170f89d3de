// An image as the matrix [pixels, taps * channels] of its windows, for one group of channels. The axes are (h, w).
// With SPREADS the image is the convolution's result, and a pixel of the input gathers from the windows that it is in.

fn patch_element(channel_group: u32, pixel: u32, column: u32) -> VectorOfA {
    let size = p.sizes.xy;  // of the image
    let pixels = p.sizes.zw;
    let stride = p.strides_and_padding.xy;
    let padding = p.strides_and_padding.zw;
    let channels = p.a_strides.x;
    let tap = column / channels;
    let line = pixel / pixels.y;
    let place = vec2u(line % pixels.x, pixel % pixels.y);
    let reach = vec2u(tap / p.taps.x, tap % p.taps.x) * p.taps.zw;
    // What is before the image wraps round to past it.
#if SPREADS
    let start = place + padding - reach;
    let at = start / stride;
    let is_inside = all(start < vec2u(1u << 31u)) && all(at * stride == start) && all(at < size);
#else
    let at = place * stride - padding + reach;
    let is_inside = all(at < size);
#endif
    let source = (line / pixels.x * size.x + at.x) * size.y + at.y;
    let index = source * p.a_strides.y + channel_group * channels + column % channels;
    var value = VectorOfA();
    if (is_inside) { value = a[index / select(1u, 4u, A_VECTORS)]; }
    return value;
}
