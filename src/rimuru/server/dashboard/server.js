// Talks to the server, with the key if it wants one. The scripts are joined into one module, this one first.

const $ = (selector) => document.querySelector(selector);

// Text only ever enters the page as a text node.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {
  // The browser allows no storage, so a reload asks again.
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  $("#key").value = "";
  try {
    sessionStorage.setItem("key", key);
  } catch {
    // As above.
  }
});

// Paths are relative, so that the page works under a proxy's prefix.
async function ask(path, options) {
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The server gave status ${response.status}`);
}
