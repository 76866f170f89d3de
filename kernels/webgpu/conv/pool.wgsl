// Max and average pooling, a thread to each element of the result. The axes are (h, w).

struct Place { image: u32, pixel: vec2u, channel: u32 }

fn place_of(i: u32, size: vec2u) -> Place {
    let pixel = i / p.channels;
    return Place(pixel / size.y / size.x, vec2u(pixel / size.y % size.x, pixel % size.y), i % p.channels);
}

fn area() -> f32 { return f32(p.taps.x) * f32(p.taps.y); }

fn forward(i: u32) {
    let size = p.sizes.xy;
    let padding = p.strides_and_padding.zw;
    let at = place_of(i, p.sizes.zw);
    let start = at.pixel * p.strides_and_padding.xy;
    let first = max(start, padding) - padding;
    let end = min(start + p.taps.xy - padding, size);
    var value = select(0.0, -inf(), BY_MAX);
    var winner = first.x * size.y + first.y;
    for (var h = first.x; h < end.x; h++) {
        for (var pixel = h * size.y + first.y; pixel < h * size.y + end.y; pixel++) {
            let x = source[(at.image * size.x * size.y + pixel) * p.channels + at.channel];
            if (!BY_MAX) {
                value += x;
            } else if (is_nan(x) || (x > value && !is_nan(value))) {
                value = x;
                winner = pixel;
            }
        }
    }
    result[i] = select(value / area(), value, BY_MAX);
    if (has_winners) { winners[i] = winner; }
}

// A pixel gathers from the windows that it is in.
fn backward(i: u32) {
    let size = p.sizes.zw;
    let stride = p.strides_and_padding.xy;
    let at = place_of(i, p.sizes.xy);
    let padded = at.pixel + p.strides_and_padding.zw;
    let first = (max(padded + stride, p.taps.xy) - p.taps.xy) / stride;
    let end = min(padded / stride + 1u, size);
    var sum = 0.0;
    for (var h = first.x; h < end.x; h++) {
        for (var w = first.y; w < end.y; w++) {
            let j = ((at.image * size.x + h) * size.y + w) * p.channels + at.channel;
            if (!BY_MAX) {
                sum += source[j] / area();
            } else if (winners[j] == at.pixel.x * p.sizes.y + at.pixel.y) {
                sum += source[j];
            }
        }
    }
    result[i] = sum;
}
