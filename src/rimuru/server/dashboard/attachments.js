// The images that wait to go with the next message: chosen, pasted or dropped.

let attached = []; // promises of data URLs, so that a message that is sent at once waits for its files

function picture(url) {
  return Object.assign(element("img", "picture"), { src: url, alt: "An attached image" });
}

function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result ?? "data:;base64,"); // which the server refuses by name
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  for (const file of files) {
    const url = dataUrl(file);
    const remove = element("button", "quiet", "×");
    Object.assign(remove, { type: "button", title: `Remove ${file.name}`, ariaLabel: `Remove ${file.name}` });
    remove.addEventListener("click", () => {
      attached = attached.filter((each) => each !== url);
      remove.remove();
      $("#message").focus();
    });
    url.then((read) => remove.prepend(picture(read)));
    attached.push(url);
    $("#attached").append(remove);
  }
}

function takeAttached() {
  $("#attached").replaceChildren();
  return Promise.all(attached.splice(0));
}

function attachTransferred(event, { files, types }) {
  // An office program copies its text together with a picture of it.
  if ($("#attach").hidden || !files.length || types.includes("text/rtf")) return;
  event.preventDefault();
  attach(files);
}

$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", () => {
  attach($("#files").files);
  $("#files").value = "";
  $("#message").focus();
});
$("#message").addEventListener("paste", (event) => attachTransferred(event, event.clipboardData));
$("#chat").addEventListener("drop", (event) => attachTransferred(event, event.dataTransfer));
$("#chat").addEventListener("dragover", (event) => {
  if (!$("#attach").hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
});
