// Values to colours.

const TAIL = 0.001; // The share of values that an automatic window leaves out at each end.
const MOST_SAMPLES = 100_000;
const HEAT = [
  [20, 20, 110],
  [20, 130, 200],
  [60, 200, 130],
  [250, 230, 60],
];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const rgbOf = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
const isBig = (values) => typeof values[0] === "bigint";
const numbersOf = (values) => (isBig(values) ? Float64Array.from(values, Number) : values);

// The share of the way through a window. NaN stays NaN.
function ramp([low, high]) {
  if (high === low) return (value) => (value > low ? 1 : value <= low ? 0 : NaN);
  return (value) => clamp((value - low) / (high - low), 0, 1);
}

// Each fills `out` with RGBA.
const PAINTERS = {
  channels(out, tile, channels) {
    const values = numbersOf(tile.values);
    tile.channels.forEach((number, first) => {
      const { active, colour, window } = channels[number];
      if (!active || !window) return;
      const [red, green, blue] = rgbOf(colour);
      const share = ramp(window);
      for (let from = first, to = 0; to < out.length; from += tile.channels.length, to += 4) {
        const light = share(values[from]) || 0;
        out[to] += red * light;
        out[to + 1] += green * light;
        out[to + 2] += blue * light;
      }
    });
    for (let to = 3; to < out.length; to += 4) out[to] = 255;
  },

  mask(out, { values }, [{ colour }]) {
    const rgba = [...rgbOf(colour), 255];
    for (let n = 0; n < values.length; n++) if (values[n]) out.set(rgba, 4 * n);
  },

  labels(out, tile) {
    const { values, channels } = tile;
    for (let from = 0, to = 0; to < out.length; from += channels.length, to += 4) {
      if (!values[from]) continue;
      // The golden ratio keeps the hues of consecutive numbers far apart.
      const low = isBig(values) ? Number(BigInt.asIntN(32, values[from])) : values[from];
      const hue = (6 * (Math.imul(low, 0x9e3779b1) >>> 0)) / 2 ** 32;
      out[to] = 255 * (Math.abs(hue - 3) - 1);
      out[to + 1] = 255 * (2 - Math.abs(hue - 2));
      out[to + 2] = 255 * (2 - Math.abs(hue - 4));
      out[to + 3] = 255;
    }
  },

  heat(out, { values }, [{ window }]) {
    const share = ramp(window ?? [0, 1]);
    for (let n = 0; n < values.length; n++) {
      const place = share(values[n]) * (HEAT.length - 1);
      if (Number.isNaN(place)) continue;
      const stop = Math.min(Math.floor(place), HEAT.length - 2);
      for (let c = 0; c < 3; c++) {
        out[4 * n + c] = HEAT[stop][c] + (place - stop) * (HEAT[stop + 1][c] - HEAT[stop][c]);
      }
      out[4 * n + 3] = 255;
    }
  },
};

// A tile's canvas is painted again only when `style`, which stands for the channels, has changed.
function painted(tile, kind, channels, style) {
  if (tile.style !== style) {
    const { width, height } = tile;
    const pixels = new ImageData(width, height);
    PAINTERS[kind](pixels.data, tile, channels);
    tile.canvas ??= Object.assign(document.createElement("canvas"), { width, height });
    tile.canvas.getContext("2d").putImageData(pixels, 0, 0);
    tile.style = style;
  }
  return tile.canvas;
}

// The window that suits some channels of some tiles, and the extremes round it.
function measure(tiles, numbers) {
  const samples = [];
  const pixels = tiles.reduce((sum, tile) => sum + tile.width * tile.height, 0);
  const stride = Math.ceil(pixels / MOST_SAMPLES) | 1; // An even one would keep to a few columns.
  let [least, most] = [Infinity, -Infinity];
  for (const { values, channels } of tiles) {
    for (const first of numbers.map((n) => channels.indexOf(n)).filter((n) => n >= 0)) {
      for (let at = first, n = 0; at < values.length; at += channels.length, n++) {
        const value = Number(values[at]);
        if (!Number.isFinite(value)) continue;
        if (value < least) least = value;
        if (value > most) most = value;
        if (n % stride === 0) samples.push(value);
      }
    }
  }
  if (least > most) return null;
  const sorted = Float64Array.from(samples).sort();
  const cut = Math.floor(TAIL * sorted.length);
  const [low, high] = [sorted[cut], sorted.at(-1 - cut)];
  const extremes = least < most ? [least, most] : [Math.min(least, 0), Math.max(most, 0) || 1];
  return { window: low < high ? [low, high] : extremes, extremes };
}

// The shortest text that stands for exactly this value.
function textOf(value, dtype) {
  for (let digits = 1; dtype === "float32" && digits < 10; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return String(short);
  }
  return String(value);
}
