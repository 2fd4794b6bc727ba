// Without this script, phones stack the three sources and each attention shows its first head.
"use strict";

const all = (selector, inside = document) => [...inside.querySelectorAll(selector)];
const shade = (level) => Math.sqrt(level / 255);

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function press(buttons, chosen) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
}

function thumbnail(canvas, levels, keys) {
  const image = new ImageData(keys, levels.length / keys);
  const colour = getComputedStyle(canvas).color.match(/\d+/g).slice(0, 3);
  levels.forEach((level, cell) => image.data.set([...colour, 255 * shade(level)], 4 * cell));
  Object.assign(canvas, { width: image.width, height: image.height });
  // Shrinking with sharp pixels would drop whole rows and columns.
  if (Math.max(image.width, image.height) <= 24) canvas.style.imageRendering = "pixelated";
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function explore(maps) {
  const { layers, heads } = maps.dataset;
  const levels = Uint8Array.from(atob(maps.dataset.levels), (byte) => byte.charCodeAt(0));
  const [cells, queries, keys] = ["tbody td", "tbody th", "thead th"].map((x) => all(x, maps));
  const overview = maps.querySelector(".overview");
  const reading = maps.querySelector(".reading");
  let shown;

  add(overview, "span", "head");
  for (let head = 0; head < heads; head++) add(overview, "span", head);
  for (let layer = 0; layer < layers; layer++) {
    add(overview, "span", `layer ${layer}`);
    for (let head = 0; head < heads; head++) {
      const start = (layer * heads + head) * cells.length;
      const own = levels.subarray(start, start + cells.length);
      const button = add(overview, "button");
      button.title = `layer ${layer}, head ${head}`;
      thumbnail(add(button, "canvas"), own, keys.length);
      button.onclick = () => {
        shown = own;
        press(all("button", overview), button);
        maps.querySelector(".chosen").textContent = button.title;
        reading.textContent = "\u00a0";
        cells.forEach((cell, index) => cell.style.setProperty("--w", shade(own[index])));
      };
    }
  }
  cells.forEach((cell, index) => {
    const [query, key] = [queries[Math.floor(index / keys.length)], keys[index % keys.length]];
    cell.onpointerenter = () => {
      const weight = (shown[index] / 255).toFixed(2);
      reading.textContent = `“${query.textContent}” gives “${key.textContent}” a weight of ${weight}`;
    };
  });
  overview.querySelector("button").click();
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
tabs[0].click();

// Where only one source fits, the names become tabs.
for (const button of all(".names button")) {
  button.onclick = () => (document.body.dataset.shown = button.dataset.impl);
}
document.body.dataset.shown = "torch";
