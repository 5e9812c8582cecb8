// Fills the panels with the figures of /dashboard.json.

const HOLDERS = [
  { id: "experts", name: "Experts", color: "blue" },
  { id: "staging", name: "Staging", color: "ice", isRare: true },
  { id: "free", name: "Free", color: "empty" },
  { id: "prefix", name: "Prefix cache", color: "violet" },
  { id: "conv", name: "Conv state", color: "pink", isRare: true },
  { id: "ssm", name: "SSM state", color: "coral", isRare: true },
  { id: "kv", name: "Requests' KV", color: "amber" },
];
const LANES = [
  { id: "resident", name: "In the pool", color: "blue" },
  { id: "fetch", name: "Fetched on demand", color: "green" },
  { id: "stream", name: "Streamed ahead", color: "ice" },
  { id: "cpu", name: "Computed in host RAM", color: "pink" },
];
const SMOOTHING_SECONDS = 5;

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(share * 100)}%`;
const duration = (seconds) => (seconds && seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`);
const size = (bytes) => (bytes >= 2 ** 30 ? `${number(bytes / 2 ** 30)} GiB` : `${number(bytes / 2 ** 20)} MiB`);

function smoothed(values) {
  return values.map((_, second) => {
    const recent = values.slice(Math.max(0, second + 1 - SMOOTHING_SECONDS), second + 1);
    return sum(recent) / recent.length;
  });
}

const usesDisk = (seconds) => seconds.at(-1).disk_read_bytes !== null;

function showFigure(panel, figure, note) {
  $(`${panel} .figure b`).textContent = figure;
  $(`${panel} .figure span`).textContent = note;
}

function showRequests(seconds) {
  const { running, waiting } = seconds.at(-1);
  const series = [
    { name: "running", color: "amber", values: seconds.map((second) => second.running) },
    { name: "queued", color: "muted", values: seconds.map((second) => second.waiting) },
  ];
  showFigure("#requests", number(running), `running · ${number(waiting)} queued`);
  drawLegend($("#requests .legend"), series);
  drawChart($("#requests .chart"), series, { style: "bars", format: number, least: 4 });
}

function showThroughput(seconds) {
  const values = smoothed(seconds.map((second) => second.generated_tokens));
  const read = smoothed(seconds.map((second) => second.prompt_tokens)).at(-1);
  showFigure("#throughput", number(values.at(-1)), `tokens/s generated · ${number(read)} read`);
  const series = [{ name: "generated", color: "green", values }];
  drawChart($("#throughput .chart"), series, { style: "line", format: number, least: 10 });
}

function showLatency(seconds) {
  const requests = sum(seconds.map((second) => second.first_tokens));
  const mean = sum(seconds.map((second) => second.first_tokens * second.first_token_seconds)) / requests;
  const note = `mean of ${number(requests)} ${requests === 1 ? "request" : "requests"}`;
  showFigure("#latency", requests ? duration(mean) : "–", requests ? note : "no recent request");
  const series = [{ name: "wait", color: "violet", values: seconds.map((second) => second.first_token_seconds) }];
  drawChart($("#latency .chart"), series, { style: "bars", format: duration, least: 0.1 });
}

function showPool(seconds) {
  const series = HOLDERS.map((holder) => {
    const values = seconds.map((second) => second.pool_bytes[holder.id]);
    return { ...holder, values, figure: size(values.at(-1)) };
  }).filter(({ isRare, values }) => !isRare || values.some(Boolean));
  drawLegend($("#pool .legend"), series);
  const top = sum(Object.values(seconds.at(-1).pool_bytes));
  drawChart($("#pool .chart"), series, { style: "bands", format: size, top });
}

function showLanes(seconds, isLive) {
  const uses = LANES.map(({ id }) => smoothed(seconds.map((second) => second.expert_uses[id])));
  const totals = seconds.map((_, second) => sum(uses.map((values) => values[second])));
  const series = LANES.map((lane, index) => {
    let share = 0; // uses are counted when a step ends, so the last share stands during a long one
    const values = uses[index].map((value, second) => {
      if (totals[second] || !seconds[second].running || !isLive) share = value / totals[second] || 0;
      return share;
    });
    return { ...lane, values, figure: percent(share) };
  });
  const read = size(smoothed(seconds.map((second) => second.disk_read_bytes)).at(-1));
  const disk = usesDisk(seconds) ? [{ name: "Read from the disk first", color: "muted", figure: `${read}/s` }] : [];
  drawLegend($("#lanes .legend"), [...series, ...disk]);
  drawChart($("#lanes .chart"), series, { style: "bands", format: percent, top: 1 });
}

function showExperts(layers, before, absent) {
  const rows = layers.map((digits, layer) =>
    [...digits].map((digit, expert) => (digit === "0" ? "empty" : before[layer]?.[expert] === "0" ? "ice" : "blue")),
  );
  const cells = rows.flat();
  const resident = cells.filter((color) => color !== "empty").length;
  const note = `${number(resident)} of ${number(cells.length)}`;
  showFigure("#experts", cells.length ? percent(resident / cells.length) : "–", cells.length ? note : "");
  drawLegend($("#experts .legend"), [
    { name: "In the pool", color: "blue" },
    { name: "Just arrived", color: "ice" },
    { name: absent, color: "empty" },
  ]);
  drawGrid($("#experts canvas"), rows);
}

let figures = null;
let earlierExperts = [];

function takeFigures(data) {
  earlierExperts = figures?.experts ?? [];
  figures = data;
  drawPanels();
}

function drawPanels() {
  if (!figures || !$("#pool").clientWidth) return;
  for (const show of [showRequests, showThroughput, showLatency, showPool]) show(figures.seconds);
  showLanes(figures.seconds, !figures.problem);
  showExperts(figures.experts, earlierExperts, usesDisk(figures.seconds) ? "In RAM or on the disk" : "In host RAM only");
}

addEventListener("resize", drawPanels);
