// Without this script, phones stack the three sources and each attention shows its first head.
"use strict";

const all = (selector, inside = document) => [...inside.querySelectorAll(selector)];
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const NOT_A_NUMBER = 2 ** 16 - 1;
const HEADS_LISTED = 5;
const NARROW = matchMedia("(max-width: 899px)"); // as in figures.css

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function press(buttons, chosen) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
}

// Where an arrow key leads from `index`, in a grid of `count` things. It stops at the edges.
function neighbour(index, key, columns, count) {
  const [down, right] = ARROWS[key];
  const [column, next] = [(index % columns) + right, index + down * columns + right];
  return column >= 0 && column < columns && next >= 0 && next < count ? next : index;
}

// The reverse of AttentionMaps.encoded.
function decode({ levels, levelsPerLog }) {
  const bytes = Uint8Array.from(atob(levels), (byte) => byte.charCodeAt(0));
  return Float64Array.from(new Uint16Array(bytes.buffer), (level) =>
    level === NOT_A_NUMBER ? NaN : level && Math.exp((1 - level) / levelsPerLog));
}

function inWords(weight) {
  if (weight === 0) return "exactly 0";
  if (weight < 1e-28) return "less than 1e-28";
  return weight < 0.001 ? weight.toExponential(1) : weight.toPrecision(2);
}

function thumbnail(canvas, weights, keys) {
  const image = new ImageData(keys, weights.length / keys);
  const colour = getComputedStyle(canvas).color.match(/\d+/g).slice(0, 3);
  weights.forEach((x, cell) => image.data.set([...colour, 255 * Math.sqrt(x)], 4 * cell));
  Object.assign(canvas, { width: image.width, height: image.height });
  // Shrinking with sharp pixels would drop whole rows and columns.
  if (Math.max(image.width, image.height) <= 24) canvas.style.imageRendering = "pixelated";
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function explore(maps) {
  const [layers, heads] = [JSON.parse(maps.dataset.layers), +maps.dataset.heads];
  const weights = decode(maps.dataset);
  const [cells, queries, keys] = ["tbody td", "tbody th", "thead th"].map((x) => all(x, maps));
  const [overview, table, list] = [".overview", "table", ".strongest"].map((x) => maps.querySelector(x));
  const weightsOf = (map) => weights.subarray(map * cells.length, (map + 1) * cells.length);
  const buttons = [];
  let [shown, read] = [0, 0]; // a head of some layer, and a cell

  function readCell(index) {
    cells[read].classList.remove("read");
    cells[(read = index)].classList.add("read");
    const [query, key] = [queries[Math.floor(read / keys.length)], keys[read % keys.length]];
    maps.querySelector(".reading").textContent = `In ${buttons[shown].title}, ` +
      `“${query.textContent}” gives “${key.textContent}” a weight of ${inWords(weightsOf(shown)[read])}.`;
  }

  function pin(index) {
    maps.classList.toggle("pinned", index !== undefined);
    readCell(index ?? read);
  }

  // Many heads rest on the first token when they find nothing, which would crowd out all the others.
  function listHeads(word, question, candidates) {
    const eligible = candidates.filter((cell) => cell % keys.length || keys[0] === word);
    const best = buttons.map((_, map) => {
      const weights = weightsOf(map);
      const cell = eligible.reduce((a, b) => (weights[b] > weights[a] ? b : a), eligible[0]);
      return { map, cell, weight: weights[cell] };
    }).filter((x) => x.weight > 0).sort((a, b) => b.weight - a.weight).slice(0, HEADS_LISTED);
    for (const label of [...queries, ...keys]) label.classList.toggle("asked", label === word);
    maps.querySelector(".about-word").textContent =
      best.length ? question : `“${word.textContent}” sees no token but the first.`;
    list.replaceChildren();
    for (const { map, cell, weight } of best) {
      const other = keys.includes(word) ? queries[Math.floor(cell / keys.length)] : keys[cell % keys.length];
      add(list, "button", `${buttons[map].title}: “${other.textContent}” ${inWords(weight)}`).onclick = () => {
        showHead(map);
        pin(cell);
      };
    }
  }

  function showHead(index) {
    buttons[shown].tabIndex = -1; // so that Tab passes all the heads in one step
    buttons[(shown = index)].tabIndex = 0;
    press(buttons, buttons[shown]);
    maps.querySelector(".chosen").textContent = buttons[shown].title;
    weightsOf(shown).forEach((weight, cell) => {
      cells[cell].style.setProperty("--w", Math.sqrt(weight) || 0);
      cells[cell].classList.toggle("hidden", weight === 0);
    });
    readCell(read);
  }

  add(overview, "span", "head");
  for (let head = 0; head < heads; head++) add(overview, "span", head);
  for (const layer of layers) {
    add(overview, "span", `layer ${layer}`);
    for (let head = 0; head < heads; head++) {
      const [button, index] = [add(overview, "button"), buttons.length];
      const title = `layer ${layer}, head ${head}`;
      buttons.push(Object.assign(button, { title, tabIndex: -1, onclick: () => showHead(index) }));
      thumbnail(add(button, "canvas"), weightsOf(index), keys.length);
    }
  }
  overview.onclick = () => NARROW.matches && table.scrollIntoView({ block: "nearest" });
  const isPinned = () => maps.classList.contains("pinned");
  cells.forEach((cell, index) => {
    cell.onclick = () => pin(isPinned() && index === read ? undefined : index);
    // Not on entering a cell: the page may scroll under a pointer that lies still.
    cell.onmousemove = () => isPinned() || readCell(index);
  });
  queries.forEach((word, row) => (word.onclick = () => listHeads(word,
    `“${word.textContent}” attends most here, apart from the first token:`,
    keys.map((_, column) => row * keys.length + column))));
  keys.forEach((word, column) => (word.onclick = () => listHeads(word,
    `“${word.textContent}” is attended to most here:`,
    queries.map((_, row) => row * keys.length + column))));
  table.tabIndex = 0;
  maps.onkeydown = (event) => {
    if (event.key === "Escape") pin();
    if (event.key === "Enter" && event.target === table) queries[Math.floor(read / keys.length)].click();
    if (!(event.key in ARROWS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (event.target === table && !event.shiftKey) {
      readCell(neighbour(read, event.key, keys.length, cells.length));
      cells[read].scrollIntoView({ block: "nearest", inline: "nearest" });
    } else {
      showHead(neighbour(shown, event.key, heads, buttons.length));
      if (event.target !== table) buttons[shown].focus();
    }
  };
  showHead(0);
}

const tabs = all("#explorer .tabs button");
const attentions = all("#explorer .maps");
attentions.forEach(explore);
tabs.forEach((tab, chosen) => {
  tab.onclick = () => {
    press(tabs, tab);
    attentions.forEach((maps, index) => (maps.hidden = index !== chosen));
  };
});
tabs[0]?.click();

// Where only one source fits, the names become tabs.
for (const button of all(".names button")) {
  button.onclick = () => (document.body.dataset.shown = button.dataset.impl);
}
document.body.dataset.shown = "torch";

// A selection that starts in one framework's code takes nothing else.
document.onpointerdown = ({ target }) => {
  const column = target.closest(".source, .aliases > *");
  const impl = ["torch", "flax", "numpy"].find((name) => column?.classList.contains(name));
  document.body.dataset.selecting = impl ?? "";
};

for (const button of all(".copy")) {
  button.hidden = !navigator.clipboard; // which a page served over plain HTTP does not get
  button.onclick = async () => {
    const lines = all("code", button.closest(".source")).map((line) => `${line.textContent}\n`);
    await navigator.clipboard.writeText(lines.join(""));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
