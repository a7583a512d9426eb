// What surrounds the picture. Strings only ever become text nodes, since files supply some.

const SCALE_BAR = 140; // Its greatest length.
const UNITS = [
  [1e3, "mm"],
  [1, "µm"],
  [1e-3, "nm"],
];

function make(tag, name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (name) element.className = `gpuarrays-${name}`;
  element.append(...children);
  return element;
}

const button = (text, title, onclick) =>
  make("button", "", { type: "button", title, onclick }, text);

const input = (type, label, properties, changed) =>
  make("input", "", { type, ariaLabel: label, ...properties, oninput: (e) => changed(e.target) });

function scaleBar(zoom, mpp) {
  const each = mpp?.[0] ?? 1;
  const most = (SCALE_BAR / zoom) * each;
  const power = 10 ** Math.floor(Math.log10(most));
  const length = power * ([5, 2].find((n) => n * power <= most) ?? 1);
  const [size, unit] = mpp ? (UNITS.find(([size]) => length >= size) ?? UNITS[2]) : [1, "px"];
  return {
    width: (length / each) * zoom,
    text: `${Number((length / size).toPrecision(1))} ${unit}`,
  };
}

// Two sliders on one track, and their numbers. `refresh` shows a window that was set elsewhere.
function windowControl(layer, channel, changed) {
  const whole = !layer.dtype.startsWith("float");
  const set = (end) => (field) => {
    if (!Number.isFinite(field.valueAsNumber)) return;
    channel.window = (channel.window ?? [0, 1]).with(end, field.valueAsNumber);
    channel.fixed = channel.chosen = true;
    refresh(field);
    changed();
  };
  const fields = (type) =>
    ["low", "high"].map((name, end) =>
      input(type, `${channel.name} ${name}`, { step: whole ? 1 : "any" }, set(end)),
    );
  const [sliders, numbers] = [fields("range"), fields("number")];
  function refresh(source) {
    if (!channel.window) return;
    const ends = [...channel.window, ...(channel.extremes ?? [])];
    const reach =
      source?.type === "range" ? {} : { min: Math.min(...ends), max: Math.max(...ends) };
    channel.window.forEach((value, end) => {
      Object.assign(sliders[end], reach, { value });
      if (numbers[end] !== source)
        numbers[end].value = whole ? value : Number(value.toPrecision(4));
    });
  }
  const automatic = button("Auto", "Fit the window to what is on screen", () => {
    channel.fixed = channel.chosen = channel.measured = false;
    changed();
  });
  const track = make("span", "track", {}, ...sliders);
  const colours = layer.kind === "heat" ? HEAT.map((rgb) => `rgb(${rgb})`) : null;
  if (colours) track.style.setProperty("--track", `linear-gradient(to right, ${colours})`);
  refresh();
  return { parts: [numbers[0], track, numbers[1], automatic], refresh };
}

function colourControl(channel, changed) {
  return input("color", `${channel.name} colour`, { value: channel.colour }, (field) => {
    Object.assign(channel, { colour: field.value, chosen: true });
    changed();
  });
}

const row = (...parts) => make("div", "row", {}, ...parts);
const caption = (text, ...before) =>
  make("label", "name", { title: text }, ...before, make("span", "", {}, text));

function stackRows({ stack }, position, changed) {
  return stack.flatMap(([axis, length], n) => {
    const shown = make("output", "", {}, `${position[n]}`);
    const slider = input("range", axis, { max: length - 1, value: position[n] }, (field) => {
      shown.value = position[n] = field.valueAsNumber;
      changed();
    });
    return length > 1 ? [row(caption(axis), slider, shown)] : [];
  });
}

function channelRows(layer, changed) {
  const plain = layer.rgb ? layer.dtype === "uint8" : layer.discrete && layer.channels.length === 1;
  if (plain || layer.kind !== "channels") return [];
  return layer.channels.map((channel) => {
    const toggle = input("checkbox", channel.name, { checked: channel.active }, (field) => {
      channel.active = field.checked;
      changed();
    });
    const { parts, refresh } = windowControl(layer, channel, changed);
    const element = row(caption(channel.name, toggle), colourControl(channel, changed), ...parts);
    return Object.assign(element, { refresh });
  });
}

function overlayExtras(layer, changed) {
  const [channel] = layer.channels;
  channel.name = "overlay";
  if (layer.kind === "heat") return windowControl(layer, channel, changed);
  return { parts: layer.kind === "mask" ? [colourControl(channel, changed)] : [] };
}

const workText = (name, { whole, text }) => `${whole ? "the whole " : ""}${name}: about ${text}`;

function notice(name, trouble, again) {
  if (trouble.type === "refusal") {
    const text = `The ${name} is not computed here: this view would work through about ${trouble.text}.`;
    const hint =
      "Zoom in, or give it levels. If every pixel depends on the whole slide, compute that part first.";
    const words = make("div", "", {}, make("div", "", {}, text), make("small", "", {}, hint));
    return make("div", "notice", {}, words, button("Compute this view", "", again));
  }
  const summary = make("summary", "", {}, `The ${name} failed here. ${trouble.text}`);
  const details = make("details", "", {}, summary, make("pre", "", {}, trouble.trace ?? ""));
  return make(
    "div",
    "notice gpuarrays-failure",
    { role: "alert" },
    details,
    button("Try again", "", again),
  );
}

function readOut(layer, { values, exact }, overlay) {
  const shown = values.filter(([number]) => layer.channels[number].active);
  const texts = shown.map(([number, value]) => {
    const text = layer.kind === "mask" ? (value ? "True" : "False") : textOf(value, layer.dtype);
    const named = !layer.rgb && layer.channels.length > 1;
    return named ? `${layer.channels[number].name}: ${text}` : text;
  });
  return `${overlay ? "overlay " : layer.rgb ? "RGB " : ""}${exact ? "" : "≈ "}${texts.join(", ")}`;
}
