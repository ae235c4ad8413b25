// Renders a chart for each case of a history that matches the filter, up to `caseLimit` charts.
// `_encode_series_data` in timeline_layout.py produces the input.
(() => {
  const section = document.getElementById("trails");
  const findElement = (selector) => section.querySelector(selector);
  const { resolutions, unit, cases, points, machines, machineChanges } = JSON.parse(findElement("script").textContent);
  const [PAGE_SIZE, LEFT, RIGHT, TOP, BOTTOM] = [24, 40, 294, 8, 118];
  const MAX_MARKERS = 80, MAX_MACHINE_CHANGE_LINES = 40;
  const historyIndexRange = points.at(-1)[0] - points[0][0] || 1;
  const scaleX = (pointIndex) => LEFT + ((RIGHT - LEFT) * (points[pointIndex][0] - points[0][0])) / historyIndexRange;
  let caseLimit = PAGE_SIZE;

  const decodeDeltas = (deltas, total = 0) => deltas.map((delta) => (total += delta));
  // A counter value of 0 is stored as a tiny number, so a `logRatio` beyond ±46 is a change from or to 0.
  const formatRatio = (logRatio, digits) => (
    logRatio > 46 ? "from 0" : logRatio < -46 ? "0" : Math.exp(logRatio).toPrecision(digits - (logRatio < 0)));

  function formatValue(value) {
    const scaleLabels = unit === "ns" ? [" ns", " µs", " ms", " s"] : ["", "k", "M", "G", "T"];
    const exponent = Math.max(0, Math.min(scaleLabels.length - 1, Math.floor(Math.log10(value) / 3)));
    const unitSuffix = ["B", "/s", "s"].includes(unit) ? unit : "";
    return Number((value / 1000 ** exponent).toPrecision(3)) + scaleLabels[exponent] + unitSuffix;
  }

  function appendSvgElement(parent, tag, attributes, text = "") {
    const element = document.createElementNS(parent.namespaceURI, tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    element.textContent = text;
    return parent.appendChild(element);
  }

  function buildChart([name, indexDeltas, logRatioDeltas, valueDeltas, changeRanges, segmentStarts]) {
    const [pointIndices, encodedValues] = [decodeDeltas(indexDeltas), decodeDeltas(valueDeltas)];
    const logRatios = decodeDeltas(logRatioDeltas).map((logRatio) => logRatio * resolutions[0]);
    // The y axis covers at least ±5%, so that noise is not magnified.
    const minLogRatio = logRatios.reduce((minimum, logRatio) => Math.min(minimum, logRatio), -0.05);
    const maxLogRatio = logRatios.reduce((maximum, logRatio) => Math.max(maximum, logRatio), 0.05);
    const scaleY = (logRatio) => BOTTOM - ((BOTTOM - TOP) * (logRatio - minLogRatio)) / (maxLogRatio - minLogRatio);
    const figure = findElement("template").content.firstElementChild.cloneNode(true);
    const [svg, output] = [figure.querySelector("svg"), figure.querySelector("output")];
    appendCaseName(figure.querySelector("figcaption"), name);
    for (const [startIndex, endIndex, highlight] of changeRanges) {
      const width = Math.max(2, scaleX(endIndex) - scaleX(startIndex));
      appendSvgElement(svg, "rect", { class: highlight, x: scaleX(endIndex) - width, y: TOP, width, height: BOTTOM - TOP });
    }
    for (const logRatio of [0, minLogRatio, maxLogRatio].filter((tick) => !tick || Math.abs(scaleY(tick) - scaleY(0)) > 11)) {
      appendSvgElement(svg, "path", { class: "gridline", d: `M${LEFT} ${scaleY(logRatio)}H${RIGHT}` });
      const text = formatRatio(logRatio, 3);
      appendSvgElement(svg, "text", { x: LEFT - 5, y: scaleY(logRatio) + 4, "text-anchor": "end" }, text);
    }
    const lineTop = machineChanges.length > MAX_MACHINE_CHANGE_LINES ? BOTTOM : TOP;
    appendSvgElement(svg, "path", {
      class: "machine-change",
      d: machineChanges.map((pointIndex) => `M${scaleX(pointIndex)} ${lineTop}V${BOTTOM + 4}`).join(""),
    });
    appendSvgElement(svg, "text", { x: LEFT, y: 134 }, points[0][2]);
    appendSvgElement(svg, "text", { x: RIGHT, y: 134, "text-anchor": "end" }, points.at(-1)[2]);
    const segmentStartSet = new Set(segmentStarts);
    const vertices = pointIndices.map(
      (pointIndex, index) => `${scaleX(pointIndex).toFixed(1)} ${scaleY(logRatios[index]).toFixed(1)}`);
    const pathCommands = vertices.map(
      (vertex, index) => (index && !segmentStartSet.has(pointIndices[index]) ? "L" : "M") + vertex);
    appendSvgElement(svg, "path", { class: "trail", d: pathCommands.join("") });
    if (vertices.length <= MAX_MARKERS) {
      appendSvgElement(svg, "path", { class: "markers", d: vertices.map((vertex) => `M${vertex}h0`).join("") });
    }
    const cursor = appendSvgElement(svg, "circle", { r: 4 });

    let selectedIndex;
    function selectPoint(index) {
      selectedIndex = Math.max(0, Math.min(pointIndices.length - 1, index));
      const [, label, date, subject, machineIndex] = points[pointIndices[selectedIndex]];
      cursor.setAttribute("cx", scaleX(pointIndices[selectedIndex]));
      cursor.setAttribute("cy", scaleY(logRatios[selectedIndex]));
      const valueText = encodedValues[selectedIndex]
        ? `, ${formatValue(Math.exp((encodedValues[selectedIndex] - 1e6) * resolutions[1]))}` : "";
      output.replaceChildren();
      appendElement(output, "b", { textContent: `${formatRatio(logRatios[selectedIndex], 4)}${valueText} at ${label}` });
      appendElement(output, "span", { textContent: `${date} ${subject}` });
      appendElement(output, "span", { textContent: machines[machineIndex] });
    }
    function selectNearestPoint(event) {
      const bounds = svg.getBoundingClientRect();
      const getDistance = (index) => Math.abs(
        scaleX(pointIndices[index]) - (300 * (event.clientX - bounds.left)) / bounds.width);
      selectPoint(pointIndices.reduce(
        (nearestIndex, _, index) => (getDistance(index) < getDistance(nearestIndex) ? index : nearestIndex), 0));
    }
    svg.addEventListener("pointermove", selectNearestPoint);
    svg.addEventListener("pointerdown", selectNearestPoint);
    svg.addEventListener("keydown", (event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (direction) selectPoint(selectedIndex + direction);
    });
    selectPoint(changeRanges.length ? pointIndices.indexOf(changeRanges[0][1]) : pointIndices.length);
    return figure;
  }

  function renderCharts() {
    const patterns = findElement("input").value.trim().toLowerCase().split(/\s+/).map(compileSearchTerm);
    const matchingCases = cases.filter(([name]) => patterns.every((pattern) => pattern.test(name.toLowerCase())));
    findElement(".plots").replaceChildren(...matchingCases.slice(0, caseLimit).map(buildChart));
    findElement(".controls output").textContent = `${matchingCases.length} of ${cases.length} cases`;
    findElement(".more").hidden = matchingCases.length <= caseLimit;
  }

  findElement("input").addEventListener("input", () => { caseLimit = PAGE_SIZE; renderCharts(); });
  findElement(".more").addEventListener("click", () => { caseLimit += PAGE_SIZE; renderCharts(); });
  section.hidden = false;
  addEventListener("pageshow", renderCharts);
})();
