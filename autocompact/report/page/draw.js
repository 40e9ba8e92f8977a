// Builds elements and draws plots. Text only ever enters the page as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) made.append(child);
  }
  return made;
}

function draw(place, plot) {
  const fitted = { width: "container", autosize: { type: "fit-x", contains: "padding" } };
  const options = { actions: false, renderer: "svg" };
  const columns = Math.max(2, Math.floor(place.clientWidth / 140));
  const config = { ...plot.config, legend: { ...plot.config.legend, columns } };
  return vegaEmbed(place, { ...plot, ...fitted, config, background: null }, options);
}

// Draws the plots that are visible. One in a closed section waits, because it has no width yet.
function drawVisible() {
  for (const script of document.querySelectorAll("figure > script")) {
    if (script.closest("details:not([open])")) continue;
    draw(script.nextElementSibling, JSON.parse(script.textContent));
    script.remove();
  }
}

document.addEventListener("toggle", drawVisible, true);
drawVisible();

const count = (value) => value.toLocaleString("en");
const usd = (value) => "$" + value.toLocaleString("en", { maximumSignificantDigits: 3 });
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);

