// Refreshes the page by patching only the changed DOM nodes, which preserves focus, selection and form input.
const refreshIntervalMs = 1000 * document.body.dataset.refresh;
const MAX_LOOKUPS = 10;
const page = document.getElementById("page");
const changeLog = document.getElementById("changes");

async function fetchRelative(relativeUrl) {
  // Resolve against the origin: location.href may contain credentials, which fetch rejects.
  const url = new URL(relativeUrl, location.origin + location.pathname);
  return fetch(url, { signal: AbortSignal.timeout(refreshIntervalMs) });
}

async function refreshPage() {
  const text = await fetchRelative(location.search).then((response) => response.text()).catch(() => "");
  const newDocument = new DOMParser().parseFromString(text, "text/html");
  const newPage = newDocument.querySelector("body[data-refresh] > #page");
  document.body.classList.toggle("stale", !newPage);
  if (!newPage) {
    page.querySelector("h1").textContent = "Nothing is known: the exporter does not respond";
    document.title = "Nothing is known · jobwatch";
    return;
  }
  const previousRows = getUnhealthyRows();
  const focusedElement = document.activeElement;
  document.title = newDocument.title;
  patchNode(page, newPage);
  // Moving an element removes its focus.
  if (focusedElement !== document.activeElement) focusedElement.focus({ preventScroll: true });
  const currentRows = getUnhealthyRows();
  const removedRows = [...previousRows].filter(([key]) => !currentRows.has(key));
  if (page.querySelector("main")) await announceStateChanges(removedRows);
}

// Updates oldNode and its descendants in place to equal newNode.
function patchNode(oldNode, newNode) {
  if (oldNode.isEqualNode(newNode)) return;
  if (oldNode.nodeType === Node.TEXT_NODE) return patchText(oldNode, newNode.data);
  for (const name of new Set([...oldNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    if (name === "open") continue; // the user may have toggled a <details> element
    const value = newNode.getAttribute(name);
    if (value === null) oldNode.removeAttribute(name);
    else if (value !== oldNode.getAttribute(name)) oldNode.setAttribute(name, value);
  }
  // Match each new child to the first unmatched old child with the same key. Insert it if there is none.
  const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unmatchedNodes = new Map([...oldNode.childNodes].map((node) => [getNodeKey(node), []]));
  for (const node of oldNode.childNodes) unmatchedNodes.get(getNodeKey(node)).push(node);
  const pairs = [...newNode.childNodes].map((node) => [unmatchedNodes.get(getNodeKey(node))?.shift(), node]);
  for (const node of [...unmatchedNodes.values()].flat()) {
    if (node.dataset?.persistent === undefined) node.remove(); // only the response to a form has its reply
  }
  // Moving an element would clear its selection, so move the whitespace nodes between elements instead.
  let previous = null;
  for (const [matchedNode, node] of pairs) {
    if (matchedNode) patchNode(matchedNode, node);
    const child = matchedNode ?? node;
    const isInOrder = matchedNode
      && (!previous || previous.compareDocumentPosition(matchedNode) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (!isInOrder || child.nodeType === Node.TEXT_NODE && child.previousSibling !== previous) {
      oldNode.insertBefore(child, previous ? previous.nextSibling : oldNode.firstChild);
    }
    previous = child;
  }
}

// Replaces only the substring that differs, which preserves a selection around it.
function patchText(node, text) {
  const oldText = node.data;
  const minLength = Math.min(oldText.length, text.length);
  let prefixLength = 0;
  let suffixLength = 0;
  while (prefixLength < minLength && oldText[prefixLength] === text[prefixLength]) prefixLength++;
  while (suffixLength < minLength - prefixLength && oldText.at(-1 - suffixLength) === text.at(-1 - suffixLength)) {
    suffixLength++;
  }
  const replacement = text.slice(prefixLength, text.length - suffixLength);
  node.replaceData(prefixLength, oldText.length - prefixLength - suffixLength, replacement);
}

function getUnhealthyRows() {
  return new Map([...page.querySelectorAll("[data-unhealthy]")].map((row) => [row.dataset.key, { ...row.dataset }]));
}

// Announces the new state of each row that is no longer listed as unhealthy. It queries the API, because the shard
// may have recovered or only moved to another page.
async function announceStateChanges(rows) {
  const messages = await Promise.all(rows.slice(0, MAX_LOOKUPS).map(async ([, { job, shard, state }]) => {
    const name = shard ? `${job}, shard ${shard},` : job;
    const response = await fetchRelative(`api/v1/shards?${new URLSearchParams({ job, shard })}`).catch(() => null);
    if (!response?.ok) return `${name} ${response?.status === 404 ? "is no longer watched" : "has changed or moved"}.`;
    const [shardStatus] = await response.json();
    const title = page.querySelector(`option[value="${shardStatus.state}"]`).text;
    return shardStatus.state !== state && `${name} is now ${title.toLowerCase()}.`;
  }));
  if (rows.length > MAX_LOOKUPS) messages.push(`${rows.length - MAX_LOOKUPS} more have changed or moved.`);
  const time = new Date().toLocaleTimeString();
  for (const message of messages.filter(Boolean)) {
    changeLog.append(Object.assign(document.createElement("p"), { textContent: `${time} ${message}` }));
  }
  while (changeLog.children.length > MAX_LOOKUPS + 1) changeLog.firstChild.remove();
}

// Make the history entry of a form's response a GET, so that a reload does not submit the form again.
if (page.querySelector(".action-reply")) history.replaceState(null, "");
setInterval(refreshPage, refreshIntervalMs);
// Timers are delayed in a background tab and while the computer is suspended.
document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
// After back navigation, the browser would restore form input that does not match the displayed results.
addEventListener("pageshow", () => document.querySelector("form[role=search]")?.reset());
changeLog.addEventListener("click", () => changeLog.replaceChildren());
