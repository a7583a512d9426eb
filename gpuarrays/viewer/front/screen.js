// One display of a widget.

const PAUSE = 60; // Milliseconds of rest, so that the views a gesture passes are not asked for.

class Screen {
  #id = Math.random().toString(36).slice(2);
  #pointer = null;
  #asking = false;
  #troubles = [];

  constructor(model, store, parent) {
    Object.assign(this, { model, store });
    this.image = new Layer(model.get("_image"), store);
    this.position = this.image.stack.map(([axis, length]) => (axis === "z" ? length >> 1 : 0));
    this.camera = new Camera(this.image.size);
    parent.append(this.#build());
    this.#setOverlay();
    const pointed = (offset) => {
      this.#pointer = offset;
      this.#showReadOut();
      this.#askSoon();
    };
    steer(this.canvas, this.camera, () => this.#moved(), pointed);
    this.listeners = Object.entries({
      "change:_overlay": () => this.#setOverlay(),
      "change:opacity": () => this.#changed(),
      "change:region": () => `${model.get("region")}` !== `${this.told}` && this.#place(),
    });
    for (const [event, listener] of this.listeners) model.on(event, listener);
    this.observer = new ResizeObserver(() => this.#place());
    this.observer.observe(this.canvas);
    store.screens.add(this);
  }

  remove() {
    this.store.screens.delete(this);
    this.observer.disconnect();
    for (const [event, listener] of this.listeners) this.model.off(event, listener);
    clearTimeout(this.timer);
    cancelAnimationFrame(this.frame);
    // A widget outlives its output, so each run of a cell would leave its tiles behind.
    const gone = !this.store.screens.size;
    if (gone) this.store.keepLayers([]);
    this.#send([], gone);
  }

  // An overlay that cannot be seen is not computed.
  get layers() {
    if (!this.camera.size.every(Boolean)) return [];
    return this.overlay && this.model.get("opacity") ? [this.image, this.overlay] : [this.image];
  }

  shows(key) {
    return this.layers.some((layer) => layer.needed.has(key));
  }

  hear(reply) {
    for (const key of reply.type === "tile" ? [] : reply.tiles.map(keyOf)) {
      for (const layer of this.layers.filter(({ needed }) => needed.has(key))) {
        if (reply.type === "work") layer.work = reply;
        else layer.troubles.set(key, reply);
      }
    }
    this.#drawSoon();
  }

  #build() {
    const changed = () => this.#changed();
    const tool = (text, title, act) => button(text, title, () => (act(), this.#moved()));
    const tools = make(
      "div",
      "tools",
      {},
      tool("+", "Zoom in", () => this.camera.zoomBy(2)),
      tool("−", "Zoom out", () => this.camera.zoomBy(0.5)),
      tool("Fit", "Show everything", () => this.camera.show([0, 0, ...this.image.size])),
    );
    this.canvas = make("canvas", "", { tabIndex: 0, ariaLabel: "The image" });
    this.sheet = make("canvas");
    for (const name of ["scale", "notices", "values", "status", "extras"])
      this[name] = make("div", name);
    const stage = make("div", "stage", {}, this.canvas, tools, this.scale, this.notices);
    stage.style.height = `${this.model.get("_height")}px`;
    this.opacity = input("range", "opacity", { max: 1, step: 0.01 }, (field) => {
      this.model.set("opacity", field.valueAsNumber);
      this.model.save_changes();
    });
    this.overlayRow = row(caption("overlay opacity"), this.opacity, this.extras);
    this.rows = channelRows(this.image, changed);
    this.root = make(
      "div",
      "view",
      { ariaBusy: "true" },
      stage,
      make("div", "bar", {}, this.values, this.status),
      ...stackRows(this.image, this.position, changed),
      make("div", "channels", {}, ...this.rows),
      this.overlayRow,
    );
    this.root.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes the keys.
    return this.root;
  }

  #setOverlay() {
    const description = this.model.get("_overlay");
    this.overlay = description && new Layer(description, this.store, this.overlay);
    this.store.keepLayers([this.image.number, description?.number]);
    this.overlayControl = this.overlay && overlayExtras(this.overlay, () => this.#changed());
    this.extras.replaceChildren(...(this.overlayControl?.parts ?? []));
    this.overlayRow.hidden = !this.overlay;
    this.#changed();
  }

  // `told` is the kernel's region when the user last steered. Any other was set from Python.
  #place() {
    const { camera, canvas, model } = this;
    if (!canvas.clientWidth) return; // Hiding the tab does not stop what the user asked for.
    camera.size = [canvas.clientWidth, canvas.clientHeight];
    if (`${model.get("region")}` !== `${this.told}`) {
      camera.show(model.get("region"));
      this.told = null;
      this.steered = false;
    }
    this.#changed();
  }

  #moved() {
    this.steered = true;
    this.told = this.model.get("region");
    this.#changed();
  }

  #changed() {
    this.camera.ratio = devicePixelRatio;
    for (const layer of this.layers) layer.aim(this.camera, this.position);
    this.root.ariaBusy = "true";
    this.#drawSoon();
    this.#askSoon();
  }

  #askSoon() {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.#ask(), PAUSE);
  }

  #ask(allowed) {
    if (this.steered) {
      this.steered = false;
      this.model.set("region", (this.told = this.camera.region));
      this.model.save_changes();
    }
    const wish = (addresses, allow = false) => {
      const [layer, grid, plane, channels] = addresses[0];
      return { layer, grid, plane, channels, allow, tiles: addresses.map((a) => a.slice(-2)) };
    };
    // Refused tiles are listed again with new ones, so that the cost is that of the whole view.
    const wishes = this.layers.flatMap((layer) => {
      const keys = layer.missing.filter((key) => layer.troubles.get(key)?.type !== "failure");
      if (!layer.waiting.length) return [];
      for (const key of keys) layer.troubles.delete(key);
      return [
        wish(
          keys.map((key) => layer.needed.get(key)),
          layer === allowed,
        ),
      ];
    });
    for (const [, found] of this.#readings()) if (!found.exact) wishes.push(wish([found.address]));
    if (wishes.length || this.#asking) this.#send(wishes);
    this.#asking = wishes.length > 0;
  }

  #send(wishes, gone = false) {
    this.model.send({ screen: this.#id, seen: this.store.seen, wishes, gone });
  }

  #drawSoon() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.#draw();
    });
  }

  #draw() {
    const { camera, canvas, sheet, layers } = this;
    if (!layers.length) return;
    if (layers.filter((layer) => layer.settleWindows()).length) {
      for (const control of [...this.rows, this.overlayControl]) control?.refresh?.();
    }
    const [width, height] = camera.size.map((length) => Math.round(length * camera.ratio));
    const context = Object.assign(canvas, { width, height }).getContext("2d");
    context.rect(...camera.box([0, 0], this.image.size));
    context.clip();
    for (const layer of layers) {
      layer.draw(Object.assign(sheet, { width, height }).getContext("2d"), camera);
      context.globalAlpha = layer === this.overlay ? this.model.get("opacity") : 1;
      context.drawImage(sheet, 0, 0);
    }
    const bar = scaleBar(camera.zoom, this.image.mpp);
    this.scale.replaceChildren(bar.text, make("div", "", { style: `width: ${bar.width}px` }));
    const waiting = layers.reduce((sum, layer) => sum + layer.waiting.length, 0);
    const zoom = `${Number((100 * camera.zoom).toPrecision(3))}%`;
    for (const layer of layers) if (!layer.waiting.length) layer.work = null;
    const works = layers
      .filter(({ work }) => work)
      .map((layer) => workText(layer === this.image ? "image" : "overlay", layer.work));
    const tiles = waiting ? [`computing ${waiting} tile${waiting > 1 ? "s" : ""}`] : [];
    this.status.textContent = [...tiles, ...works, zoom].join(" · ");
    this.root.ariaBusy = `${waiting > 0}`;
    this.opacity.value = this.model.get("opacity");
    this.#showNotices();
    this.#showReadOut();
  }

  // They are rebuilt only when they change, or a button would vanish under the pointer.
  #showNotices() {
    const troubles = this.layers.flatMap((layer) => {
      const all = layer.missing.map((key) => layer.troubles.get(key));
      const found = ["refusal", "failure"].map((type) => all.find((t) => t?.type === type));
      return found.filter(Boolean).map((trouble) => [layer, trouble]);
    });
    const same = ([, trouble], n) => trouble === this.#troubles[n][1];
    if (troubles.length === this.#troubles.length && troubles.every(same)) return;
    this.#troubles = troubles;
    const notices = troubles.map(([layer, trouble]) =>
      notice(layer === this.image ? "image" : "overlay", trouble, () => {
        for (const [key, { type }] of layer.troubles)
          if (type === trouble.type) layer.troubles.delete(key);
        this.#ask(trouble.type === "refusal" && layer);
        this.#draw();
      }),
    );
    this.notices.replaceChildren(...notices);
  }

  #point() {
    const point = this.#pointer && this.camera.pointAt(this.#pointer);
    return point?.every((at, axis) => at >= 0 && at < this.image.size[axis]) ? point : null;
  }

  #readings() {
    const point = this.#point();
    const readings = point ? this.layers.map((layer) => [layer, layer.read(point)]) : [];
    return readings.filter(([, found]) => found);
  }

  #showReadOut() {
    const [x, y] = this.#point()?.map(Math.floor) ?? [];
    const texts = this.#readings().map(([layer, found]) =>
      readOut(layer, found, layer !== this.image),
    );
    const size = `${this.image.size.join(" × ")} pixels`;
    this.values.textContent = x === undefined ? size : [`x ${x}, y ${y}`, ...texts].join(" · ");
  }
}

export default () => {
  const store = new Store();
  return {
    initialize({ model }) {
      model.on("msg:custom", (reply, buffers) => store.receive(reply, buffers));
    },
    render({ model, el }) {
      const screen = new Screen(model, store, el);
      return () => screen.remove();
    },
  };
};
