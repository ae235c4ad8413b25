"use strict";

function appendElement(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Append `name` with <wbr> after each "/", so that it wraps between axes and not inside a number.
function appendCaseName(element, name) {
  name.split(/(?<=\/)/).forEach((part) => element.append(part, document.createElement("wbr")));
}

// Return a RegExp that matches `term`. A term that starts with a letter matches only at the start
// of a word. A trailing number must match completely: "n:1" does not match "n:10".
function compileSearchTerm(term) {
  const escapedTerm = term.replace(/[^\w\s]/g, "\\$&");
  return new RegExp(`${/^[a-z]/.test(term) ? "(?<![a-z])" : ""}${escapedTerm}${/\d$/.test(term) ? "(?!\\d)" : ""}`);
}

// Add filtering, sorting, pagination and speed-up bars to the table in `section`.
function initializeTable(section) {
  const findElement = (selector) => section.querySelector(selector);
  const isGrouped = "grouped" in section.dataset;
  const rows = JSON.parse(findElement("script").textContent).map(
    ([cells, sortKeys, note, highlight, category, group, speedupBar]) => {
      const searchText = [group, ...cells, note].join(" ").toLowerCase();
      return { cells, sortKeys: sortKeys || [], note, highlight, category, group, speedupBar, searchText };
    });
  const groupIndices = new Map([...new Set(rows.map((row) => row.group))].map((name, index) => [name, index]));
  const headers = [...section.querySelectorAll("thead th")];
  const pageSize = Number(section.dataset.pageSize);
  const compareText = new Intl.Collator("en", { numeric: true }).compare;
  let rowLimit = pageSize;

  // All bars use the same logarithmic scale. An interval that exceeds the scale is clipped.
  const hasBars = rows.some((row) => row.speedupBar.length);
  const scaleHalfWidth = 1.25 * rows.reduce(
    (maximum, row) => Math.max(maximum, Math.abs(Math.log(row.speedupBar[0] ?? 1))), 0.1);
  const toPercent = (speedup) => Math.min(100, Math.max(0, 50 + (50 * Math.log(speedup)) / scaleHalfWidth));
  if (hasBars) {
    headers.at(-1).before(
      appendElement(findElement("thead tr"), "th", { className: "bar-column", textContent: "worse | better" }));
  }

  function renderBar(rowElement, speedupBar) {
    const cell = rowElement.insertCell(headers.length - 1);
    cell.className = "bar-column";
    if (!speedupBar.length) return;
    const [speedup, low, high] = speedupBar;
    const container = appendElement(cell, "div", { className: "bar" });
    if (low) appendElement(container, "i").style.cssText = `left:${toPercent(low)}%;right:${100 - toPercent(high)}%`;
    appendElement(container, "b").style.left = `${toPercent(speedup)}%`;
  }

  // Return the rows that match the category menu and the search box. If the query equals a case
  // name, return only that case; otherwise each word of the query is a search term.
  function filterRows() {
    const query = findElement("input").value.trim().toLowerCase();
    const category = findElement("select").value;
    const categoryRows = rows.filter((row) => !category || row.category === category);
    const isExactMatch = (row) => (isGrouped ? row.group : row.cells[0]).toLowerCase() === query;
    if (query && rows.some(isExactMatch)) return categoryRows.filter(isExactMatch);
    const patterns = query.split(/\s+/).map(compileSearchTerm);
    return categoryRows.filter((row) => patterns.every((pattern) => pattern.test(row.searchText)));
  }

  function renderRows() {
    const matchingRows = filterRows();
    const body = document.createElement("tbody");
    let group;
    for (const row of matchingRows.slice(0, rowLimit)) {
      if (isGrouped && row.group !== group) {
        const heading = appendElement(body, "tr", { className: "group" });
        appendCaseName(appendElement(heading, "th", { colSpan: headers.length, scope: "rowgroup" }), group = row.group);
      }
      const rowElement = appendElement(body, "tr", { className: row.highlight });
      row.cells.forEach((text, column) => {
        const cell = appendElement(rowElement, "td", { className: headers[column].className });
        cell.dataset.title = headers[column].textContent;
        if (column) cell.append(text); else appendCaseName(cell, text);
      });
      if (row.note) appendElement(rowElement.firstChild, "small", { textContent: row.note });
      if (hasBars) renderBar(rowElement, row.speedupBar);
    }
    findElement("tbody").replaceWith(body);
    findElement("output").textContent = `${matchingRows.length} of ${rows.length} rows`;
    findElement(".more").hidden = matchingRows.length <= rowLimit;
  }

  function sortRows(column) {
    const sign = headers[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const isNumeric = rows.some((row) => row.sortKeys[column] != null);
    rows.sort((left, right) => {
      if (left.group !== right.group) return groupIndices.get(left.group) - groupIndices.get(right.group);
      if (!isNumeric) return sign * compareText(left.cells[column], right.cells[column]);
      const [leftKey, rightKey] = [left.sortKeys[column], right.sortKeys[column]];
      // Rows without a sort key come last in both directions.
      return (leftKey == null) - (rightKey == null) || sign * (leftKey - rightKey);
    });
    renderRows();
  }

  const categories = new Set(rows.map((row) => row.category));
  categories.forEach((category) => appendElement(findElement("select"), "option", { value: category, textContent: category }));
  findElement("select").hidden = categories.size < 2;
  headers.forEach((header, column) => header.addEventListener("click", () => sortRows(column)));
  findElement(".controls").addEventListener("input", () => { rowLimit = pageSize; renderRows(); });
  findElement(".more").addEventListener("click", () => { rowLimit += pageSize; renderRows(); });
  findElement(".controls").hidden = false;
  addEventListener("pageshow", renderRows); // history navigation may restore the controls' values
  renderRows();
}

// On a narrow screen the charts form one column above the table, so collapse them.
if (innerWidth < 560 && document.querySelectorAll(".plot").length > 2) {
  document.getElementById("scaling").open = false;
}
document.querySelectorAll(".rows").forEach(initializeTable);
