// The chat box. A turn that fails is shown, and left out of the conversation.

let conversation = [];
let replying = null; // the AbortController of the reply under way

function addTurn(className, text = "") {
  const turn = element("div", className, text);
  $("#turns").append(turn);
  turn.parentElement.scrollTop = turn.parentElement.scrollHeight;
  return turn;
}

async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}

async function converse(text, signal) {
  const earlier = conversation; // Clear replaces the list, and this turn then joins the old one
  const question = { role: "user", content: text };
  addTurn("user", text);
  const [reasoning, answer, turns] = [addTurn("reasoning"), addTurn("assistant"), $("#turns")];
  try {
    const body = JSON.stringify({ messages: [...earlier, question], stream: true });
    const response = await ask("v1/chat/completions", { method: "POST", body, signal });
    for await (const { delta, finish_reason } of choicesOf(response)) {
      const isFollowing = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) answer.append(delta.content);
      if (isFollowing) turns.scrollTop = turns.scrollHeight;
      if (finish_reason === "length") addTurn("problem", "The reply was cut off at the server's limit.");
    }
  } catch (error) {
    if (!signal.aborted) {
      addTurn("problem", error.message);
      return;
    }
  }
  earlier.push(question, { role: "assistant", content: answer.textContent });
  if (!answer.textContent) answer.remove();
}

$("#chat form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = $("#message").value;
  if (replying || !text.trim()) return;
  $("#message").value = "";
  replying = new AbortController();
  [$("#send").hidden, $("#stop").hidden] = [true, false];
  await converse(text, replying.signal);
  replying = null;
  [$("#send").hidden, $("#stop").hidden] = [false, true];
});

$("#stop").addEventListener("click", () => replying?.abort());

$("#clear").addEventListener("click", () => {
  replying?.abort();
  conversation = [];
  $("#turns").replaceChildren();
});
