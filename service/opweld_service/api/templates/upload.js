// Lets a model be dropped anywhere on the page, and shows how far its upload is.

const form = document.getElementById("upload");
const [button, bar, status, problem] = ["button", "progress", "output", ".problem"].map((part) => form.querySelector(part));

function showIdle(message) {
  problem.textContent = message;
  status.value = "";
  bar.hidden = true;
  button.ariaDisabled = null;
}

const isForModel = ({ dataTransfer, target }) =>
  dataTransfer.types.includes("Files") && (target.type !== "file" || target === form.model);

document.addEventListener("dragover", (event) => isForModel(event) && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!isForModel(event)) return;
  event.preventDefault();
  const { files, items } = event.dataTransfer;
  const isOneFile = files.length === 1 && !items[0].webkitGetAsEntry()?.isDirectory;
  problem.textContent = isOneFile ? "" : "Drop one file. Pack a folder, or several files, as a zip or tar first.";
  if (isOneFile) form.model.files = files;
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (button.ariaDisabled) return;
  if (form.model.files[0].size > Number(form.dataset.limit)) return showIdle("The model is larger than this service takes.");

  const request = new XMLHttpRequest();
  request.upload.onprogress = ({ loaded, total }) => {
    bar.value = loaded / total;
    status.value = loaded < total ? `Uploading: ${Math.floor(100 * bar.value)}%` : "Storing the upload…";
  };
  request.onerror = () => showIdle("The upload broke off. Check the connection, and try again.");
  request.onload = () => {
    if (request.status === 200) return location.assign(request.responseURL);
    if (request.status === 401) return location.reload();
    showIdle(request.response?.error?.message ?? `The service answered ${request.status} ${request.statusText}`);
  };
  request.open("POST", form.action);
  request.responseType = "json";
  request.send(new FormData(form));
  showIdle("");
  // Not `disabled`, which would drop the focus.
  button.ariaDisabled = "true";
  bar.hidden = false;
  bar.value = 0;
  status.value = "Uploading…";
});

// The Back button may restore the page as it was in mid-upload.
addEventListener("pageshow", ({ persisted }) => persisted && showIdle(""));
