// The chat box. A turn that fails, or is stopped before it has an answer, is left out of the conversation.

const DRAW_MILLISECONDS = 50; // tokens that come within this time are laid out together
const LOST = "The connection to the server was lost.";

let conversation = [];
let replying = null; // the AbortController of the reply under way

// Makes a change to the log, and keeps its end in view unless the reader has scrolled away from it.
function following(change) {
  const turns = $("#turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error(LOST);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(response.status, chunk.error.message);
      yield* chunk.choices;
    }
  }
}

// Draws a reply's deltas into `exchange`, a few at a time.
function replyWriter(exchange) {
  const boxes = { reasoning: element("div", "reasoning"), content: element("div", "assistant") };
  const fields = Object.entries(boxes).map(([name, box]) => ({ name, write: markdownWriter(box), due: "" }));
  exchange.append(...Object.values(boxes));
  let timer = null;
  const flush = () => {
    clearTimeout(timer);
    timer = null;
    following(() => {
      for (const field of fields.filter(({ due }) => due)) {
        field.write(field.due);
        field.due = "";
      }
    });
  };
  const add = (delta) => {
    for (const field of fields) field.due += delta[field.name] ?? "";
    timer ??= setTimeout(flush, DRAW_MILLISECONDS);
  };
  return { add, flush };
}

function offerRetry(exchange, text, urls) {
  const retry = element("button", "quiet retry", "Retry");
  retry.addEventListener("click", () => {
    exchange.remove();
    send(text, urls);
  });
  exchange.append(retry);
}

async function converse(text, urls, signal) {
  const earlier = conversation; // Clear replaces the list, and this turn then joins the old one
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: urls.length ? [...images, { type: "text", text }] : text };
  const exchange = element("div", "exchange", element("div", "user", ...urls.map(picture), text));
  const reply = replyWriter(exchange);
  $("#turns .retry")?.remove();
  $("#turns").append(exchange);
  $("#turns").scrollTop = $("#turns").scrollHeight;
  let [answer, problem, isKept] = ["", "", true];
  try {
    const body = JSON.stringify({ messages: [...earlier, question], stream: true });
    const response = await ask("v1/chat/completions", { method: "POST", body, signal });
    for await (const { delta, finish_reason } of choicesOf(response)) {
      answer += delta.content ?? "";
      reply.add(delta);
      if (finish_reason === "length") problem = "The reply was cut off at the server's limit.";
    }
  } catch (error) {
    isKept = signal.aborted && answer !== "";
    if (!isKept) problem = signal.aborted ? "Stopped." : error instanceof Refusal ? error.message : LOST;
  }
  reply.flush();
  if (isKept) earlier.push(question, { role: "assistant", content: answer });
  following(() => {
    if (problem) exchange.append(element("div", "problem", problem));
    if (!isKept) offerRetry(exchange, text, urls);
  });
}

// Send stays where it is, so that the second half of a double click cannot land on Stop.
function showReplying(isReplying) {
  if (document.activeElement === $("#stop") || isReplying) $("#message").focus();
  $("#stop").hidden = !isReplying;
  $("#send").ariaDisabled = $("#turns").ariaBusy = isReplying;
}

async function send(text, urls) {
  replying = new AbortController();
  showReplying(true);
  await converse(text, await urls, replying.signal);
  replying = null;
  showReplying(false);
}

function fitMessage() {
  $("#message").style.height = "auto";
  $("#message").style.height = `${$("#message").scrollHeight + 2}px`;
}

$("#chat form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("#message").value;
  $("#message").focus();
  if (replying || !(text.trim() || attached.length)) return;
  $("#message").value = "";
  fitMessage();
  send(text, takeAttached());
});

$("#message").addEventListener("input", fitMessage);
$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#chat form").requestSubmit();
});

$("#stop").addEventListener("click", () => replying?.abort());

$("#clear").addEventListener("click", () => {
  replying?.abort();
  conversation = [];
  takeAttached();
  $("#turns").replaceChildren();
});

$("#enlarge").addEventListener("click", () => {
  following(() => {
    $("#enlarge").textContent = $("main").classList.toggle("chatting") ? "Shrink" : "Enlarge";
  });
  drawPanels();
});
