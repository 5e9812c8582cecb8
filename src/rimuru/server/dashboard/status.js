// Reads /dashboard.json once a second, and shows the view that suits the server's state.

const KEY_ADVICE = $("#key-note").textContent;

let reads = 0;

function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text; // or a screen reader repeats it
}

function showView(view) {
  const isNew = $(view).hidden;
  for (const each of ["main", "#unlock", "#loading"]) $(each).hidden = each !== view;
  if (isNew && view === "#unlock") $("#key").focus();
}

function showStatus(text, isLive = false) {
  setText("#status", text);
  $("#status").classList.toggle("live", isLive);
  $("main").classList.toggle("stale", !isLive);
}

function showLoading(model, { stage, done, total }) {
  showView("#loading");
  showStatus("Loading");
  setText("#loading h2", `Loading ${model}`);
  setText("#loading p", total ? `${stage}: ${Math.floor((100 * done) / total)}%` : stage);
  if (total) $("#loading progress").value = done / total;
  else $("#loading progress").removeAttribute("value");
}

function showFailure(error) {
  if (error.status === 401) {
    showView("#unlock");
    showStatus("Locked");
    setText("#key-note", key ? "The server refused that key." : KEY_ADVICE);
    return;
  }
  showStatus(error instanceof Refusal ? error.message : "The server does not answer");
  $("#loading").hidden = true;
}

async function refresh() {
  const read = ++reads;
  let data, failure;
  try {
    data = await (await ask("dashboard.json", { signal: AbortSignal.timeout(10_000) })).json();
  } catch (error) {
    failure = error;
  }
  if (read !== reads) return; // a key was entered meanwhile
  if (failure) return showFailure(failure);
  setText("#model", data.model);
  if (data.loading) return showLoading(data.model, data.loading);
  showView("main");
  $("#attach").hidden = !data.reads_images;
  showStatus(data.problem ?? "Live", !data.problem);
  takeFigures(data);
}

async function keepRefreshing() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(keepRefreshing, 1000);
  }
}

$("#unlock").addEventListener("submit", refresh);
keepRefreshing();
