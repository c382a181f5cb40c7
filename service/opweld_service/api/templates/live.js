// Fetches this page again, and brings each [data-live] part up to date. The first part's value is
// the pause in seconds. Only nodes that differ are touched, so focus, selection and scrolling stay.

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.data = fresh.data);
  for (const { name } of [...node.attributes]) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) node.setAttribute(name, value);

  const left = [...node.childNodes];
  for (const child of [...fresh.childNodes]) {
    const isTwin = (old) => old.nodeName === child.nodeName && old.id === child.id;
    // A child with an id may lie behind some that are gone. Others pair up in order.
    const at = (child.id ? left : left.slice(0, 1)).findIndex(isTwin);
    if (at < 0) {
      node.insertBefore(child, left[0] ?? null);
    } else {
      for (const gone of left.splice(0, at)) gone.remove();
      update(left.shift(), child);
    }
  }
  for (const gone of left) gone.remove();
}

async function refresh() {
  const response = await fetch(location.href, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(15000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // The job is gone, or the person has logged out.
  if ([401, 404].includes(response.status) || page.querySelector("[action='/login']")) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
}

(async () => {
  const stale = document.getElementById("stale");
  for (;;) {
    const seconds = document.querySelector("[data-live]").dataset.live;
    await new Promise((resume) => setTimeout(resume, 1000 * seconds));
    if (document.hidden) continue;
    const note = await refresh().then(() => "", () => "The service does not answer, so this page may be out of date. Trying again…");
    if (stale.textContent !== note) stale.textContent = note;
  }
})();
