// Shows a growing reply's Markdown: code, lists, tables, headings and emphasis. HTML, links and images stay text.
// A finished line is drawn once and never touched again, so a token costs the same however long the reply is.

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)]) +(.*)/s;
const HEADING = /^#{1,6} +(.*)/s;
const ROW = /^\s*\|(.*)\|\s*$/s;
const RULE = /^\s*(?:-{3,}|\*{3,})\s*$/;
// A lone star inside a word or between spaces is arithmetic or a wildcard, and so are two after a word.
const SPAN = /`([^`]+)`|(?<![\w*])\*\*(?=\S)([^*]+)\*\*|(?<![\w*])\*(?=\w)([^*`]+)(?<=\S)\*(?![\w*])/g;

function spans(text) {
  const parts = [];
  let done = 0;
  for (const { 0: whole, 1: code, 2: strong, 3: stressed, index } of text.matchAll(SPAN)) {
    const span = code ? element("code", "", code) : element(strong ? "strong" : "em", "", ...spans(strong ?? stressed));
    parts.push(text.slice(done, index), span);
    done = index + whole.length;
  }
  return [...parts, text.slice(done)];
}

// Adds one line under `root`. Returns the one node that it added, if any, and the blocks that are then open.
function placeLine(root, line, { lists = [], code, table }) {
  const indent = line.search(/\S/);
  const add = (parent, node, open) => ({ node: parent.appendChild(node), open });
  if (code) {
    const bare = line.trim();
    if (bare.startsWith(code.fence) && /^(`+|~+)$/.test(bare)) return { open: { lists } };
    const text = line.slice(Math.min(code.indent, Math.max(indent, 0)));
    return add(code.block, element("code", "", `${text}\n`), { lists, code });
  }
  if (indent < 0) return add(lists.at(-1)?.item ?? root, element("div", "gap"), { lists });

  const outer = lists.filter((list) => list.indent < indent);
  const parent = outer.at(-1)?.item ?? root;
  let match;
  if ((match = FENCE.exec(line))) {
    const block = element("pre", "");
    return add(parent, block, { lists: outer, code: { block, fence: match[2], indent } });
  }
  if ((match = ITEM.exec(line))) {
    const [item, tag] = [element("li", "", ...spans(match[3])), match[2] ? "ol" : "ul"];
    if (match[2]) item.value = match[2];
    const begun = lists[outer.length]?.block.localName === tag && lists[outer.length].block;
    const block = begun || element(tag, "", item);
    const open = { lists: [...outer, { block, item, indent }] };
    return begun ? add(block, item, open) : add(parent, block, open);
  }
  if ((match = ROW.exec(line))) {
    if (table?.rows.length === 1 && /^[\s|:-]+$/.test(line)) return { open: { lists: outer, table } };
    const cells = match[1].split(/(?<!\\)\|/).map((cell) => spans(cell.trim().replaceAll("\\|", "|")));
    const row = element("tr", "", ...cells.map((cell) => element(table ? "td" : "th", "", ...cell)));
    const open = { lists: outer, table: table ?? element("table", "", row) };
    return table ? add(table, row, open) : add(parent, open.table, open);
  }
  if (RULE.test(line)) return add(parent, element("hr", ""), { lists: outer });
  if ((match = HEADING.exec(line))) return add(parent, element("h3", "", ...spans(match[1])), { lists: outer });
  return add(parent, element("div", "", ...spans(outer.length ? line.trimStart() : line)), { lists: outer });
}

// Returns a function that takes the next piece of the text.
function markdownWriter(root) {
  let [open, unfinished, draft] = [{}, "", null];
  return (text) => {
    draft?.remove();
    const lines = (unfinished + text).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines) ({ open } = placeLine(root, line, open));
    draft = unfinished ? placeLine(root, unfinished, open).node : null;
  };
}
