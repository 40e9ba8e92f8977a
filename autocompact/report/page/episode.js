// Loads one episode, and shows it.

const SHOWN_LINES = 10;
const SHOWN_CHARACTERS = 1200;
const TRIGGERS = { model: "The model compacted", rubric: "The rubric called for a summary", forced: "Forced compaction" };
const received = new Map();
window.receiveEpisode = (key, packed) => received.set(key, packed);

// Returns a compressed episode, from the page or from a file beside it. That file is a script,
// because a page opened from disk may load scripts but may not fetch.
function packedEpisode(key) {
  const inline = document.getElementById(key);
  if (inline) return inline.textContent;
  return new Promise((resolve, reject) => {
    const script = element("script", { src: `${encodeURIComponent(data.folder)}/${key}.js` });
    script.onload = script.onerror = () => {
      if (received.has(key)) resolve(received.get(key));
      else reject(new Error(`Keep the folder ${data.folder} beside this page: it holds the episodes.`));
      received.delete(key);
      script.remove();
    };
    document.head.append(script);
  });
}

async function loadEpisode(row) {
  const text = atob(await packedEpisode(row.key));
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// Returns the text with each match of the query highlighted.
function marked(text, query) {
  if (!query) return text;
  const pattern = new RegExp(`(${query.replace(/[^\w\s]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, place) => (place % 2 ? element("mark", {}, part) : part));
}

// Returns preformatted text. The end of a long text is folded away, unless the text has a match.
function block(text, query, className = "") {
  const head = text.split("\n", SHOWN_LINES).join("\n").slice(0, SHOWN_CHARACTERS);
  const rest = text.slice(head.length).replace(/^\n/, "");
  if (rest.length < 200 || (query && text.toLowerCase().includes(query))) {
    return element("pre", { className }, marked(text, query));
  }
  const more = element("summary", {}, element("small", {}, `${count(rest.length)} more characters`));
  return [element("pre", { className }, head), element("details", {}, more, element("pre", { className }, rest))];
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function callTitle({ name, arguments: given }) {
  if (name === "bash" && "command" in given) return `$ ${asText(given.command)}`;
  if (name === "edit" && "path" in given) return `edit ${asText(given.path)}`;
  return `${name}(${Object.keys(given).length ? JSON.stringify(given) : ""})`;
}

function callView(call, query) {
  const sides = call.name === "edit" ? [["old", "removed"], ["new", "added"]] : [];
  const texts = sides.map(([key, kind]) => call.arguments[key] && block(asText(call.arguments[key]), query, kind));
  return [block(callTitle(call), query), texts];
}

// Returns how a reply's tokens were trained, or null if they were not.
function training(message, row) {
  if (message.taught) return { kind: "raised", words: "an SFT target" };
  if (!message.turn || row.advantage === undefined) return null;
  const kind = row.advantage > 0 ? "raised" : row.advantage < 0 ? "lowered" : "neutral";
  return { kind, words: `trained with advantage ${signed(row.advantage)}` };
}

function messageView(message, row, query) {
  const trained = training(message, row);
  const words = !message.turn
    ? [message.author === "harness" ? message.role : message.author]
    : [
        `turn ${message.turn}`,
        message.purpose === "action" ? message.phase : message.purpose,
        message.author === "judge" && "written by the judge",
        `${count(message.input)} in (${count(message.cached)} cached), ${count(message.output)} out`,
        message.spent && `${usd(message.spent)} so far`,
        trained?.words,
      ];
  const discarded = message.role === "assistant" && !message.turn;
  const prose = message.turn && message.purpose === "action";
  const view = element(
    "div",
    { className: `message ${message.role} ${trained?.kind ?? (discarded ? "discarded" : "")}` },
    element("small", {}, words.filter(Boolean).join(" · ")),
    message.reasoning && [element("small", {}, "reasoning"), block(message.reasoning, query, "reasoning")],
    message.text && (prose ? element("p", {}, marked(message.text, query)) : block(message.text, query)),
    (message.calls ?? []).map((call) => callView(call, query)),
    message.note && element("p", { className: "caution" }, message.note),
  );
  if (message.turn) view.dataset.turn = message.turn;
  return view;
}

function ranges(turns) {
  const runs = [];
  for (const turn of turns) {
    if (runs.at(-1)?.[1] === turn - 1) runs.at(-1)[1] = turn;
    else runs.push([turn, turn]);
  }
  const listed = runs.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return `${turns.length > 1 ? "turns" : "turn"} ${listed.join(", ")}`;
}

function rewriteView(rewrite, replies, query) {
  const line = (turn) => {
    const { calls, text } = replies[turn - 1];
    return element("div", {}, `${turn}: ${(calls?.map(callTitle).join("; ") ?? text).slice(0, 200)}`);
  };
  const fate = (name, turns) =>
    turns.length > 0 && element("details", {}, element("summary", {}, `${name} ${ranges(turns)}`), turns.map(line));
  const title = TRIGGERS[rewrite.trigger] ?? "The strategy rewrote the history";
  return element(
    "div",
    { className: "rewrite" },
    element("p", {}, element("b", {}, title), `: ${count(rewrite.before)} to ${count(rewrite.after)} tokens`),
    fate("Dropped", rewrite.dropped),
    fate("Shortened", rewrite.shortened),
    element("p", {}, `Kept the task${rewrite.kept.length ? ` and ${ranges(rewrite.kept)}` : ""}`),
    rewrite.added.map((text) => [element("small", {}, "added to the context"), block(text, query)]),
  );
}

// Returns a bar for each segment, with its trained tokens in colour. A segment is a stretch of the
// episode in which the context only grows, and it becomes one training sample.
function tokenStrips(replies, row) {
  if (!replies.some((reply) => training(reply, row))) return null;
  const longest = Math.max(...replies.map((reply) => reply.input + reply.output));
  const strips = [];
  let length = 0;
  for (const reply of replies) {
    if (reply.opens) {
      strips.push(element("div", { className: "strip" }));
      length = 0;
    }
    const span = element("span", { className: training(reply, row)?.kind ?? "", title: `turn ${reply.turn}` });
    strips.at(-1).append(element("span", { style: `flex: ${Math.max(0, reply.input - length)}` }), span);
    span.style.flex = reply.output;
    length = reply.input + reply.output;
    strips.at(-1).style.width = `${(100 * length) / longest}%`;
  }
  const when = row.update ? `in update ${row.update}, with advantage ${signed(row.advantage)}` : "in SFT";
  return [element("small", {}, `Segments. Coloured tokens are trained ${when}; grey ones are not.`), strips];
}

// Plots the context's length at each turn, which drops at each compaction.
async function drawSawtooth(pane, episode, extent) {
  const points = [];
  const firings = [];
  let turn = 0;
  for (const item of episode.flow) {
    if (item.turn) {
      turn = item.turn;
      if (item.purpose !== "compress") points.push({ turn, tokens: item.input, phase: item.phase });
    } else if (item.trigger) {
      firings.push({ turn: turn + 1, tokens: item.before, trigger: item.trigger });
      points.push({ turn: turn + 1, tokens: item.before }, { turn: turn + 1, tokens: item.after });
    }
  }
  if (!points.length) return;
  const x = { field: "turn", type: "quantitative", scale: { domain: [1, extent.turns], nice: false } };
  const y = { field: "tokens", type: "quantitative", title: "tokens in the context" };
  const limit = { mark: { type: "rule", strokeDash: [4, 4], color: "gray" }, encoding: { y } };
  const encoding = {
    x: { ...x, axis: { tickMinStep: 1, tickCount: 8, format: "d" } },
    y: { ...y, scale: { domainMax: extent.tokens * 1.05 }, axis: { format: "~s", tickCount: 4 } },
  };
  const dots = { type: "circle", tooltip: { content: "data" }, cursor: "pointer", opacity: 1 };
  const { view } = await draw(pane.querySelector("figure > div"), {
    height: 150,
    config: data.theme,
    layer: [
      { data: { values: points }, mark: { type: "line", order: false }, encoding },
      { data: { values: points.filter((point) => point.phase) }, mark: { ...dots, size: 20 }, encoding },
      { data: { values: firings }, mark: { ...dots, size: firings.length > 20 ? 15 : 70, color: "#f58518" }, encoding },
      { data: { values: episode.limit <= extent.tokens * 1.05 ? [{ tokens: episode.limit }] : [] }, ...limit },
    ].filter((layer) => layer.data.values.length),
  });
  view.addEventListener("click", (_, item) => pane.querySelector(`[data-turn="${item?.datum?.turn}"]`)?.scrollIntoView());
}

function patchView(patch, query) {
  const kind = (line) => (/^\+(?!\+\+ )/.test(line) ? "added" : /^-(?!-- )/.test(line) ? "removed" : "");
  const lines = patch.split("\n");
  if (!patch || lines.length > 3000) return block(patch || "No changes.", query);
  return element("pre", {}, lines.map((line) => element("div", { className: kind(line) }, marked(line || " ", query))));
}

function episodeView(row, episode, control, query) {
  const replies = episode.flow.filter((item) => item.turn);
  const differs = row.verdict !== "error" && (row.reward === "resolved") !== (row.verdict === "solved");
  const facts = [differs && `stricter verdict: ${row.reward}`, row.reason, `${row.steps} steps`, row.usd && usd(row.usd)];
  const listed = (title, names) => names.length > 0 && element("p", {}, `${title}: ${names.join(", ")}`);
  const { grade } = episode;
  return element(
    "article",
    {},
    element(
      "div",
      { className: "lead" },
      element("h3", {}, row.id),
      element("div", {}, element("b", { className: row.verdict }, row.verdict), ["", ...facts.filter(Boolean)].join(" · ")),
      control,
    ),
    element("figure", {}, element("div")),
    tokenStrips(replies, row),
    episode.flow.map((item) => (item.trigger ? rewriteView(item, replies, query) : messageView(item, row, query))),
    element("h3", {}, "Patch"),
    patchView(episode.patch, query),
    listed("Bulky files that the patch leaves out", episode.left_out),
    grade && [
      element("h3", {}, "Tests"),
      listed("Why the reward is 0", grade.reason ? [grade.reason] : []),
      listed("Did not pass", grade.failed),
      listed("Changes that the stricter verdict leaves out", grade.ignored),
      element("pre", {}, marked(grade.output, query)),
    ],
    episode.failures.map((cause) => element("p", { className: "caution" }, `Infrastructure error: ${cause}`)),
  );
}

