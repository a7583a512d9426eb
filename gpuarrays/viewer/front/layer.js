// One layer on one screen: which tiles it needs, how it draws them, and what lies under a point.

const TILE = 512;
const READ_OUT_GRID = 0;
const FEW_CHANNELS = 4; // Up to this many are always fetched, so that switching them is free.
const MASK_COLOUR = "#00e676";
const BLUR = 1.25; // How far a tile may be enlarged before a finer one is fetched.

class Layer {
  needed = new Map(); // The addresses of the tiles on screen, by key.
  troubles = new Map(); // The refusals and failures among them.
  work = null; // What the kernel has said of the work that the missing ones take.
  backdrop = []; // The last whole picture, which stays until the next has come.

  constructor(description, store, earlier) {
    Object.assign(this, description, { store });
    this.channels = description.channels.map((channel) => ({
      ...channel,
      ...(this.kind === "mask" && { colour: MASK_COLOUR }),
      fixed: Boolean(channel.window) || !["channels", "heat"].includes(this.kind),
    }));
    this.backdrop = earlier?.backdrop ?? [];
    if (earlier?.kind === this.kind && earlier.channels[0].chosen) this.channels = earlier.channels;
  }

  get missing() {
    return [...this.needed.keys()].filter((key) => !this.store.tiles.has(key));
  }

  get waiting() {
    return this.missing.filter((key) => !this.troubles.has(key));
  }

  get held() {
    return [...this.needed.keys()].map((key) => this.store.use(key)).filter(Boolean);
  }

  aim(camera, position) {
    const all = this.channels.map((_, n) => n);
    this.fetched = all.filter((n) => all.length <= FEW_CHANNELS || this.channels[n].active);
    this.plane = this.follows.map((axis) => (axis === null ? 0 : position[axis]));
    const fits = ({ pixel, edge }) => (pixel[0] * edge * camera.density) / TILE <= BLUR;
    this.grid = Math.max(READ_OUT_GRID + 1, this.grids.findLastIndex(fits));
    const addresses = this.fetched.length ? this.#addresses(camera) : [];
    this.needed = new Map(addresses.map((address) => [keyOf(address), address]));
    for (const key of this.troubles.keys()) if (!this.needed.has(key)) this.troubles.delete(key);
  }

  // From the middle outwards.
  #addresses(camera) {
    const { pixel, edge, size } = this.grids[this.grid];
    const [columns, rows] = [0, 1].map((axis) => {
      const [start, stop] = camera.span(axis).map((at) => clamp(at / pixel[axis], 0, size[axis]));
      const first = Math.floor(start / edge);
      const length = start < stop ? Math.ceil(stop / edge) - first : 0;
      return Array.from({ length }, (_, n) => first + n);
    });
    const distance = (place) =>
      Math.hypot(...place.map((n, axis) => (n + 0.5) * edge * pixel[axis] - camera.centre[axis]));
    const places = rows.flatMap((row) => columns.map((column) => [column, row]));
    places.sort((a, b) => distance(a) - distance(b));
    return places.map((place) => this.#known(place) ?? this.#address(this.grid, place));
  }

  // A larger tile of the same pixels that has arrived already.
  #known(place) {
    const own = this.grids[this.grid];
    for (let grid = this.grid + 1; own.exact && this.grids[grid]?.exact; grid++) {
      const ratio = this.grids[grid].edge / own.edge;
      const address = this.#address(
        grid,
        place.map((n) => Math.floor(n / ratio)),
      );
      if (this.store.tiles.has(keyOf(address))) return address;
    }
  }

  #address(grid, place) {
    return [this.number, grid, this.plane, this.fetched, ...place];
  }

  // Windows that nobody has set follow the first whole picture. Says whether any has changed.
  settleWindows() {
    const [held, whole] = [this.held, !this.waiting.length];
    const open = (this.fetched ?? []).filter((n) => {
      const { measured, extremes, active } = this.channels[n];
      return active && !measured && (whole || !extremes);
    });
    if (!held.length || this.discrete || (this.rgb && this.dtype === "uint8")) return false;
    for (const n of open) {
      const channel = this.channels[n];
      const found = measure(held, this.rgb && n < 3 ? [0, 1, 2] : [n]);
      channel.extremes = found?.extremes ?? [0, 1];
      channel.measured = whole;
      const [low, high] = found?.window ?? [0, 1];
      if (!channel.fixed) channel.window = [this.rgb ? Math.min(low, 0) : low, high];
    }
    return open.length > 0;
  }

  // Tiles of other grids fill the gaps until the right ones come.
  draw(context, camera) {
    const style = JSON.stringify(this.channels.map((c) => [c.active, c.colour, c.window]));
    const picture = (tile) => {
      const { pixel, edge } = this.grids[tile.grid];
      const corner = [tile.column * edge * pixel[0], tile.row * edge * pixel[1]];
      const end = [corner[0] + tile.width * pixel[0], corner[1] + tile.height * pixel[1]];
      const smooth = !this.discrete && this.kind !== "heat" && pixel[0] * camera.scale < 2;
      if (!camera.sees(corner, end)) return [];
      return [{ canvas: painted(tile, this.kind, this.channels, style), corner, end, smooth }];
    };
    const pictures = [...(this.missing.length ? this.#others() : []), ...this.held].flatMap(
      picture,
    );
    if (!this.waiting.length) this.backdrop = this.missing.length ? [] : pictures;
    for (const { canvas, corner, end, smooth } of this.waiting.length
      ? [...this.backdrop, ...pictures]
      : pictures) {
      const box = camera.box(corner, end);
      context.imageSmoothingEnabled = smooth;
      context.clearRect(...box);
      context.drawImage(canvas, ...box);
    }
  }

  // The least fitting first.
  #others() {
    const ours = ({ layer, grid, plane, key }) =>
      layer === this.number &&
      grid !== READ_OUT_GRID &&
      `${plane}` === `${this.plane}` &&
      !this.needed.has(key);
    const distance = (tile) => Math.abs(tile.grid - this.grid);
    return [...this.store.tiles.values()].filter(ours).sort((a, b) => distance(b) - distance(a));
  }

  // The values at a point. Unless they are `exact`, the tile at `address` would have the true ones.
  read(point) {
    const pixelIn = (grid) => point.map((at, axis) => Math.floor(at / grid.pixel[axis]));
    const finest = this.grids[READ_OUT_GRID];
    const inside = pixelIn(finest).every((n, axis) => n >= 0 && n < finest.size[axis]);
    if (!inside || !this.fetched.length) return null;
    const address = this.#address(READ_OUT_GRID, pixelIn(finest));
    for (const tile of [this.store.tiles.get(keyOf(address)), ...this.held].filter(Boolean)) {
      const grid = this.grids[tile.grid];
      const [x, y] = pixelIn(grid).map((n, axis) => n - [tile.column, tile.row][axis] * grid.edge);
      if (x < 0 || y < 0 || x >= tile.width || y >= tile.height) continue;
      const first = (y * tile.width + x) * tile.channels.length;
      const values = tile.channels.map((number, n) => [number, tile.values[first + n]]);
      return { values, exact: grid.exact, address };
    }
    return null;
  }
}
