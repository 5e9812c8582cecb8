// Draws. A series is { name, color, values }: one value for each second, the newest last.

const sum = (values) => values.reduce((total, value) => total + value, 0);
const paint = (color) => getComputedStyle(document.body).getPropertyValue(`--${color}`);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// Stacks the series, the first lowest. `top` fixes the scale; `least` is the smallest that it may choose.
// `style` is "line" or "bars" in a tile, and "bands", which are named and have a time axis, in a large chart.
function drawChart(box, series, { style, format, top, least = 1 }) {
  const count = series[0].values.length;
  const span = Math.max(60, count);
  const totals = series[0].values.map((_, second) => sum(series.map(({ values }) => values[second])));
  top ??= roundUp(Math.max(least, ...totals));

  const isLarge = style === "bands";
  const [left, right] = [isLarge ? 62 : 44, box.clientWidth];
  const [high, low] = [6, box.clientHeight - (isLarge ? 18 : 5)];
  const step = (right - left) / span;
  const x = (second) => right - (count - second) * step; // where that second begins
  const y = (value) => low - (value / top) * (low - high);
  const parts = [];

  for (const value of isLarge ? [0, top / 2, top] : [0, top]) {
    parts.push(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)));
  }
  const tick = [30, 60, 90].find((seconds) => seconds * step >= 100) ?? 180; // room for a label
  for (let ago = 0; isLarge && ago <= span; ago += tick) {
    const place = { x: right - ago * step, y: low + 16 };
    const anchor = ago === 0 ? "end" : (span - ago) * step < 30 ? "start" : "middle";
    parts.push(shape("text", { ...place, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"));
  }

  let floor = Array(count).fill(0);
  const names = [];
  for (const { name, color, values } of series.filter(({ values }) => values.some(Boolean))) {
    const ceiling = floor.map((value, second) => value + values[second]);
    const edge = (levels) =>
      levels.flatMap((level, second) => {
        const across = style === "line" ? [x(second + 1)] : [x(second), x(second + 1)];
        return across.map((at) => `${at.toFixed(1)},${y(level).toFixed(1)}`);
      });
    const fill = { fill: paint(color), "fill-opacity": style === "line" ? 0.2 : 1, "data-name": name };
    parts.push(shape("polygon", { ...fill, points: [...edge(ceiling), ...edge(floor).reverse()].join(" ") }));
    if (style === "line") {
      const stroke = { fill: "none", stroke: paint(color), "stroke-width": 2, "stroke-linejoin": "round" };
      parts.push(shape("polyline", { ...stroke, points: edge(ceiling).join(" ") }));
    }
    const room = isLarge && color !== "empty" && tallestRoom(floor, ceiling, (name.length * 9 + 16) / step);
    if (room && y(room.floor) - y(room.ceiling) >= 20) {
      const place = { x: x(room.second), y: y((room.floor + room.ceiling) / 2) + 5 };
      names.push(shape("text", { ...place, class: "band", "text-anchor": "middle" }, name));
    }
    floor = ceiling;
  }
  box.replaceChildren(shape("svg", { "aria-hidden": true }, ...parts, ...names));
}

// The tallest rectangle of `seconds` that lies inside a band.
function tallestRoom(floor, ceiling, seconds) {
  const width = Math.ceil(seconds);
  let best = null;
  for (let start = 0; start + width <= floor.length; start++) {
    const room = {
      second: start + width / 2,
      floor: Math.max(...floor.slice(start, start + width)),
      ceiling: Math.min(...ceiling.slice(start, start + width)),
    };
    if (!best || room.ceiling - room.floor >= best.ceiling - best.floor) best = room;
  }
  return best;
}

function drawLegend(list, entries) {
  list.replaceChildren(
    ...entries.map(({ name, color, figure = "" }) => {
      const swatch = element("i", "");
      swatch.style.background = paint(color);
      return element("li", "", swatch, `${name} `, element("b", "", figure));
    }),
  );
}

// `rows` holds a colour for each cell.
function drawGrid(canvas, rows) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  const paints = {};
  // The start and length of a cell along one side. Gaps are left where cells are large enough.
  const extent = (index, size) => {
    const start = Math.round(index * size);
    return [start, Math.round((index + 1) * size) - start - (size >= 8 ? 2 : size >= 3 ? 1 : 0)];
  };
  rows.forEach((colors, row) => {
    const [y, height] = extent(row, canvas.height / rows.length);
    colors.forEach((color, column) => {
      const [x, width] = extent(column, canvas.width / colors.length);
      context.fillStyle = paints[color] ??= paint(color);
      context.fillRect(x, y, width, height);
    });
  });
}
