// Shows the list of episodes, with its search and filters. The URL's fragment names the episodes
// that are open, so that a link can point to them.

const PAGE = 15;
const SEARCHED_AT_ONCE = 32;
const filters = document.getElementById("filters").elements;
const byId = new Map(data.episodes.map((row) => [row.id, row]));
const columns = [
  ["task", "task", (task, row) => element("a", { href: address(row.id) }, task)],
  ["arm", "arm", String],
  ["member", "repeat", String],
  ["verdict", "verdict", (verdict) => element("span", { className: verdict }, verdict)],
  ["reason", "ended by", String],
  ["steps", "steps", count],
  ["compactions", "compactions", count],
  ["peak", "peak tokens", count],
  ["usd", "cost", usd],
  ["update", "update", count],
  ["advantage", "advantage", signed],
].filter(([key]) => data.episodes.some((row) => (key === "usd" ? row.usd : key in row)));
const state = { found: [], page: 0, key: null, sign: 1, progress: "", search: 0, opening: 0 };

const query = () => filters.query.value.trim().toLowerCase();

function address(episode, other) {
  return "#" + new URLSearchParams(other ? { episode, other } : { episode });
}

function passesFilters(row) {
  const wanted = filters.compaction.value;
  const kinds = row.compactions ? ["any", ...row.triggers] : ["none"];
  const same = ["arm", "verdict", "reason"].every((key) => [row[key], ""].includes(filters[key].value));
  return same && (!wanted || kinds.includes(wanted));
}

function holdsText(episode, text) {
  const calls = (item) => (item.calls ?? []).flatMap((call) => Object.values(call.arguments).map(asText));
  const texts = [episode.patch, episode.grade?.output, ...episode.flow.flatMap((item) => [item.text, ...calls(item)])];
  return texts.some((each) => each?.toLowerCase().includes(text));
}

// Lists the episodes that match. A search of their text loads them in batches, and stops once a
// newer search has begun.
async function search() {
  const ticket = ++state.search;
  const text = query();
  const rows = data.episodes.filter(passesFilters);
  const named = (row) => `${row.id} ${row.task}`.toLowerCase().includes(text);
  const rest = filters.inText.checked ? rows.filter((row) => !named(row)) : [];
  Object.assign(state, { found: rows.filter(named), page: 0 });
  for (let done = 0; done < rest.length; done += SEARCHED_AT_ONCE) {
    state.progress = `; searching, ${count(rest.length - done)} to go`;
    showList();
    const batch = rest.slice(done, done + SEARCHED_AT_ONCE);
    const episodes = await Promise.all(batch.map(loadEpisode)).catch((error) => error);
    if (ticket !== state.search) return;
    if (episodes instanceof Error) return showList(`. ${episodes.message}`);
    state.found.push(...batch.filter((_, place) => holdsText(episodes[place], text)));
  }
  showList("");
}

function showList(progress = state.progress) {
  const { found, key, sign } = Object.assign(state, { progress });
  const value = (row) => row[key] ?? -Infinity;
  if (key) found.sort((a, b) => sign * ((value(a) > value(b)) - (value(a) < value(b))));
  const heading = ([name, title]) => {
    const onclick = () => {
      Object.assign(state, { key: name, sign: name === key ? -sign : 1, page: 0 });
      showList();
    };
    return element("th", {}, element("button", { onclick }, title, name === key && (sign > 0 ? " ↑" : " ↓")));
  };
  const cells = (row) => columns.map(([name, , spell]) => element("td", {}, name in row ? spell(row[name], row) : "-"));
  const first = state.page * PAGE;
  const shown = found.slice(first, first + PAGE);
  const lines = [columns.map(heading), ...shown.map(cells)].map((line) => element("tr", {}, line));
  document.getElementById("list").replaceChildren(...lines);
  const span = shown.length ? `${first + 1}–${first + shown.length} of ${count(found.length)}` : "No episode matches";
  document.getElementById("count").textContent = span + progress;
  document.getElementById("previous").disabled = first === 0;
  document.getElementById("next").disabled = first + PAGE >= found.length;
}

// Returns a menu of the task's other episodes, to open one beside this one.
function otherChoice(row, chosen) {
  const others = data.episodes.filter((other) => other.task === row.task && other !== row);
  const options = others.map((other) => new Option(`${other.id} (${other.verdict})`, other.id, false, other === chosen));
  const onchange = (event) => (location.hash = address(row.id, event.target.value));
  const choice = element("select", { onchange, ariaLabel: "Compare with" }, new Option("Compare with…", ""), options);
  return others.length > 0 && choice;
}

// Shows the one or two episodes that the URL names, with their plots on the same scale.
async function openEpisodes() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const rows = ["episode", "other"].map((name) => byId.get(asked.get(name))).filter(Boolean);
  if (!rows.length) return;
  const ticket = ++state.opening;
  const place = document.getElementById("panes");
  const episodes = await Promise.all(rows.map(loadEpisode)).catch((error) => error);
  if (ticket !== state.opening) return;
  if (episodes instanceof Error) return place.replaceChildren(element("p", { className: "caution" }, episodes.message));
  const panes = rows.map((row, n) => episodeView(row, episodes[n], !n && otherChoice(row, rows[1]), query()));
  place.replaceChildren(...panes);
  const most = (value) => episodes.flatMap((e) => e.flow).reduce((top, item) => Math.max(top, value(item) ?? 0), 2);
  const extent = { turns: most((item) => item.turn), tokens: most((item) => item.input ?? item.before) };
  await Promise.all(panes.map((pane, n) => drawSawtooth(pane, episodes[n], extent)));
  place.scrollIntoView();
}

for (const key of ["arm", "verdict", "reason"]) {
  for (const value of new Set(data.episodes.map((row) => row[key]))) filters[key].add(new Option(value));
}
for (const [name, change] of [["previous", -1], ["next", 1]]) {
  document.getElementById(name).onclick = () => {
    state.page += change;
    showList();
  };
}
Object.assign(document.getElementById("filters"), { oninput: search, onsubmit: () => false });
addEventListener("hashchange", openEpisodes);
search();
openEpisodes();
