// The tiles that have arrived, and the browser's side of the messages. server.py is the other.

const MOST_BYTES = 256 * 2 ** 20;
const BYTES_PER_ENTRY = 2 ** 16; // So that tiles of one pixel cannot pile up.
const ARRAYS = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

// A tile's address is [layer, grid, plane, channels, column, row].
const keyOf = (address) => address.join("/");

async function decode(reply, buffer) {
  let bytes = new Uint8Array(buffer.buffer ?? buffer, buffer.byteOffset, buffer.byteLength).slice();
  if (reply.deflated) {
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  }
  return new ARRAYS[reply.dtype](bytes.buffer);
}

class Store {
  tiles = new Map(); // The least recently used first.
  screens = new Set();
  seen = null;
  #bytes = 0;
  #inbox = Promise.resolve();

  // Replies are taken in order, or `seen` would not say which have arrived.
  receive(reply, buffers) {
    this.#inbox = this.#inbox.then(async () => {
      try {
        if (reply.type === "tile") this.#add(reply, await decode(reply, buffers[0]));
      } catch (error) {
        reply = { ...reply, type: "failure", text: String(error) };
      }
      this.seen = reply.serial;
      for (const screen of this.screens) screen.hear(reply);
    });
  }

  use(key) {
    const tile = this.tiles.get(key);
    if (tile && this.tiles.delete(key)) this.tiles.set(key, tile);
    return tile;
  }

  keepLayers(numbers) {
    for (const tile of this.tiles.values()) if (!numbers.includes(tile.layer)) this.#drop(tile);
  }

  #add({ tiles: [address], shape: [height, width] }, values) {
    const [layer, grid, plane, channels, column, row] = address;
    const key = keyOf(address);
    if (this.tiles.has(key)) return;
    const bytes = values.byteLength + 4 * width * height + BYTES_PER_ENTRY;
    const place = { key, layer, grid, plane, channels, column, row };
    this.tiles.set(key, { ...place, width, height, values, bytes });
    this.#bytes += bytes;
    for (const tile of this.tiles.values()) {
      if (this.#bytes <= MOST_BYTES) break;
      // What is on screen stays, or it would be asked for again without end.
      if (![...this.screens].some((screen) => screen.shows(tile.key))) this.#drop(tile);
    }
  }

  #drop(tile) {
    this.tiles.delete(tile.key);
    this.#bytes -= tile.bytes;
  }
}
