// Records a decision for each card in `localStorage`, and saves all decisions as a CSV file.
// A decision is a class index, or "exclude".
"use strict";

const EXCLUDE = "exclude";
const cards = [...document.querySelectorAll(".card")];
const classOptions = [...document.getElementById("classes").content.children];
const earlierRows = [...document.getElementById("earlier-corrections").content.children];
const keyPrefix = `flcnn-review:${document.querySelector("main").dataset.storageKey}:`;
const decisions = new Map();

function accessStorage(access) {
  try {
    return access(localStorage);
  } catch {
    document.getElementById("storage-warning").hidden = false;
    return null;
  }
}

function loadDecisions() {
  for (const card of cards) {
    const decision = accessStorage((storage) => storage.getItem(keyPrefix + card.dataset.path));
    if (decision === EXCLUDE || classOptions[decision]) decisions.set(card.dataset.path, decision);
    else decisions.delete(card.dataset.path);
  }
  renderDecisions();
}

// `decision` is undefined to undo.
function setDecision(card, decision) {
  const { path } = card.dataset;
  if (decision === undefined) {
    decisions.delete(path);
    accessStorage((storage) => storage.removeItem(keyPrefix + path));
  } else {
    decisions.set(path, decision);
    accessStorage((storage) => storage.setItem(keyPrefix + path, decision));
  }
  renderDecisions();
}

function getActionDecision(card, action) {
  return { keep: card.dataset.label, relabel: card.dataset.likely, exclude: EXCLUDE }[action];
}

// With many classes, filling every list at once would make the page slow to open.
function fillClassList(select) {
  if (select.length === 1) select.append(...classOptions.map((option) => option.cloneNode(true)));
}

function renderDecisions() {
  for (const card of cards) {
    const decision = decisions.get(card.dataset.path);
    let isOtherClass = decision !== undefined;
    for (const button of card.querySelectorAll("button")) {
      const isPressed = getActionDecision(card, button.dataset.action) === decision;
      button.setAttribute("aria-pressed", isPressed);
      isOtherClass &&= !isPressed;
    }
    const select = card.querySelector("select");
    if (isOtherClass) fillClassList(select);
    select.value = isOtherClass ? decision : "";
    select.classList.toggle("selected", isOtherClass);
    card.classList.toggle("decided", decision !== undefined);
    card.classList.toggle("excluded", decision === EXCLUDE);
  }
  const decidedCount = cards.filter((card) => decisions.has(card.dataset.path)).length;
  document.getElementById("progress").textContent = `${decidedCount} of ${cards.length} decided`;
}

function saveCorrections() {
  const earlier = earlierRows.map((row) => [row.dataset.path, row.dataset.decision]);
  const quoteCell = (cell) => (/[",;|]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const lines = [...new Map([...earlier, ...decisions])].map(([path, decision]) => {
    const label = decision === EXCLUDE ? "" : classOptions[decision].dataset.cell;
    return `${quoteCell(path)},${quoteCell(label)}\n`;
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["path,label\n", ...lines], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
}

function focusCard(index) {
  const card = cards[Math.max(0, Math.min(index, cards.length - 1))];
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const focusedCard = event.target.closest(".card");
  // Letters and arrows in a list select a class.
  if (event.target.matches("select")) {
    if (event.key === "Escape") focusedCard.focus();
    return;
  }
  const key = event.key.toLowerCase();
  const action = { k: "keep", r: "relabel", x: "exclude" }[key];
  const step = { arrowleft: -1, arrowright: 1 }[key];
  const index = cards.indexOf(focusedCard);
  if (key === "s") {
    saveCorrections();
  } else if (!action && !step && key !== "o" && key !== "u") {
    return;
  } else if (!focusedCard) {
    focusCard(cards.findIndex((card) => !decisions.has(card.dataset.path)));
  } else if (step) {
    focusCard(index + step);
  } else if (key === "o") {
    focusedCard.querySelector("select").focus();
  } else if (key === "u") {
    // A decision moves the focus to the next card.
    if (!decisions.has(focusedCard.dataset.path)) focusCard(index - 1);
    setDecision(document.activeElement.closest(".card"), undefined);
  } else if (getActionDecision(focusedCard, action) !== undefined) {
    setDecision(focusedCard, getActionDecision(focusedCard, action));
    focusCard(index + 1);
  }
  event.preventDefault();
}

for (const card of cards) {
  const select = card.querySelector("select");
  for (const type of ["focus", "pointerdown"]) select.addEventListener(type, () => fillClassList(select));
  select.addEventListener("change", () => setDecision(card, select.value || undefined));
  select.addEventListener("keyup", (event) => event.key === "Enter" && select.value && card.focus());
  for (const button of card.querySelectorAll("button")) {
    const decision = getActionDecision(card, button.dataset.action);
    const isPressed = () => decisions.get(card.dataset.path) === decision;
    button.addEventListener("click", () => setDecision(card, isPressed() ? undefined : decision));
  }
}
document.addEventListener("keydown", handleKey);
document.getElementById("save").addEventListener("click", saveCorrections);
// Another tab with the same page has changed a decision.
addEventListener("storage", loadDecisions);
loadDecisions();
cards.find((card) => !decisions.has(card.dataset.path))?.focus({ preventScroll: true });
