// Where a screen looks, and the gestures that move it. Points are [x, y] in pixels of level 0.

const MOST_ZOOM = 48;
const MOST_DENSITY = 2; // Denser displays would fetch more than the eye can tell.
const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

class Camera {
  centre = [0, 0];
  zoom = 1; // The page's pixels for each of the image's.
  size = [0, 0]; // In the page's pixels.
  ratio = 1; // The canvas's pixels for each of the page's.

  constructor(extent) {
    this.extent = extent;
  }

  get scale() {
    return this.zoom * this.ratio;
  }

  get density() {
    return this.zoom * Math.min(this.ratio, MOST_DENSITY);
  }

  get region() {
    const [[left, right], [top, bottom]] = [this.span(0), this.span(1)];
    return [left, top, right - left, bottom - top].map(Math.round);
  }

  span(axis) {
    const half = this.size[axis] / this.zoom / 2;
    return [this.centre[axis] - half, this.centre[axis] + half];
  }

  sees(corner, end) {
    return [0, 1].every(
      (axis) => corner[axis] < this.span(axis)[1] && end[axis] > this.span(axis)[0],
    );
  }

  // On whole pixels of the canvas, so that neighbours meet without a seam.
  box(corner, end) {
    const [[left, top], [right, bottom]] = [corner, end].map((point) =>
      point.map((at, axis) => Math.round((at - this.span(axis)[0]) * this.scale)),
    );
    return [left, top, right - left, bottom - top];
  }

  pointAt(offset) {
    return offset.map((at, axis) => this.span(axis)[0] + at / this.zoom);
  }

  show([x, y, width, height]) {
    this.#move([x + width / 2, y + height / 2], this.#zoomFor([width, height]));
  }

  pan(shift) {
    this.#move(
      this.centre.map((at, axis) => at - shift[axis] / this.zoom),
      this.zoom,
    );
  }

  zoomBy(factor, offset = this.size.map((length) => length / 2)) {
    const fixed = this.pointAt(offset);
    this.#move(this.centre, this.zoom * factor);
    this.pan(this.pointAt(offset).map((at, axis) => (at - fixed[axis]) * this.zoom));
  }

  #zoomFor(size) {
    return Math.min(this.size[0] / size[0], this.size[1] / size[1]);
  }

  #move(centre, zoom) {
    const whole = this.#zoomFor(this.extent);
    this.zoom = clamp(zoom, Math.min(whole / 2, 1), Math.max(whole, MOST_ZOOM));
    this.centre = centre.map((at, axis) => clamp(at, 0, this.extent[axis]));
  }
}

// Calls `moved` after each gesture, and `pointed` with the pointer's offset, or null.
function steer(canvas, camera, moved, pointed) {
  const pressed = new Map();
  const offsetOf = (event) => [event.offsetX, event.offsetY];
  const on = (type, listener) => canvas.addEventListener(type, listener, { passive: false });
  const gesture = (type, act) =>
    on(type, (event) => {
      if (act(event) === false) return;
      event.preventDefault();
      event.stopPropagation();
      moved();
    });

  on("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, offsetOf(event));
  });
  on("lostpointercapture", (event) => pressed.delete(event.pointerId));
  on("pointerleave", () => pointed(null));
  gesture("pointermove", (event) => {
    const [before, now] = [pressed.get(event.pointerId), offsetOf(event)];
    pointed(now);
    if (!before) return false;
    pressed.set(event.pointerId, now);
    const other = [...pressed.values()].find((offset) => offset !== now);
    const reach = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    if (other) camera.zoomBy(reach(now) / reach(before), other);
    else camera.pan([now[0] - before[0], now[1] - before[1]]);
  });
  gesture("wheel", (event) => {
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
    camera.zoomBy(2 ** clamp(-pixels / 240, -1, 1), offsetOf(event));
  });
  gesture("dblclick", (event) => camera.zoomBy(event.shiftKey ? 0.5 : 2, offsetOf(event)));
  gesture("keydown", ({ key, ctrlKey, metaKey }) => {
    if (ctrlKey || metaKey) return false;
    if (key in ARROWS) camera.pan(ARROWS[key].map((way, axis) => (way * camera.size[axis]) / 4));
    else if (["+", "=", "-"].includes(key)) camera.zoomBy(key === "-" ? 0.5 : 2);
    else if (key === "0") camera.show([0, 0, ...camera.extent]);
    else return false;
  });
}
