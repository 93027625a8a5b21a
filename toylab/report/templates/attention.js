"use strict";

const WHITESPACE = { " ": "␣", "\n": "↵", "\r": "␍", "\t": "⇥" };
const ARROW_STEPS = { ArrowLeft: -1, ArrowRight: 1 };

function visible(token) {
  return token.replace(/[ \n\r\t]/g, (character) => WHITESPACE[character]) || "∅";
}

function formatWeight(weight) {
  if (Number.isNaN(weight)) return "no data";
  return weight > 0 && weight < 0.00005 ? "< 0.0001" : weight.toFixed(4);
}

// The inverse of `_pack` in blocks.py: a flat array in the order [query, head, token].
function unpack(base64, missingCode) {
  const bytes = atob(base64);
  return Float32Array.from({ length: bytes.length / 2 }, (_, index) => {
    const code = bytes.charCodeAt(2 * index) + 256 * bytes.charCodeAt(2 * index + 1);
    return code === missingCode ? NaN : (code / (missingCode - 1)) ** 2;
  });
}

function startViewer(root) {
  const { examples, missingCode } = JSON.parse(root.querySelector("script").textContent);
  const field = (name) => root.querySelector(`[name="${name}"]`);
  let example, weights, cells;
  let query; // an index into example.queries, not a position

  function showExample() {
    example = examples[field("example").selectedIndex];
    weights = unpack(example.weights, missingCode);
    cells = example.tokens.map(makeCell);
    root.querySelector(".tokens").replaceChildren(...cells);
    chooseQuery(example.queries.indexOf(example.firstQuery));
  }

  function makeCell(token, position) {
    const index = example.queries.indexOf(position);
    const cell = document.createElement(index < 0 ? "span" : "button");
    cell.textContent = visible(token);
    cell.classList.toggle("marked", example.marked.includes(position));
    cell.addEventListener("mouseenter", () => (field("hovered").value = cell.title));
    cell.addEventListener("mouseleave", () => (field("hovered").value = ""));
    if (index >= 0) {
      cell.addEventListener("click", () => chooseQuery(index));
      cell.addEventListener("keydown", (event) => followArrow(event, index));
    }
    return cell;
  }

  function followArrow(event, index) {
    if (!(event.key in ARROW_STEPS)) return;
    event.preventDefault();
    chooseQuery(Math.min(Math.max(index + ARROW_STEPS[event.key], 0), example.queries.length - 1));
    cells[example.queries[query]].focus();
  }

  function chooseQuery(index) {
    query = index;
    const chosen = example.queries[query];
    for (const position of example.queries) {
      cells[position].setAttribute("aria-pressed", position === chosen);
      cells[position].tabIndex = position === chosen ? 0 : -1; // one tab stop for the whole sequence
    }
    field("query").value = `Query: ${cells[chosen].textContent} at position ${chosen}`;
    shade();
  }

  function shade() {
    const start = (query * field("head").length + field("head").selectedIndex) * cells.length;
    const row = weights.subarray(start, start + cells.length);
    const largest = row.reduce((most, weight) => Math.max(most, weight));
    let onMarked = 0;
    cells.forEach((cell, position) => {
      cell.style.setProperty("--shade", (largest > 0 ? row[position] / largest : 0).toFixed(3));
      cell.title = `${cell.textContent} at position ${position}: ${formatWeight(row[position])}`;
      if (cell.classList.contains("marked")) onMarked += row[position];
    });
    field("largest").value = formatWeight(largest);
    field("marked").value = example.marked.length ? `Weight on marked tokens: ${formatWeight(onMarked)}` : "";
    field("hovered").value = root.querySelector(".tokens > :hover")?.title ?? "";
  }

  field("example").addEventListener("change", showExample);
  field("head").addEventListener("change", shade);
  showExample();
}

document.querySelectorAll(".attention").forEach(startViewer);
