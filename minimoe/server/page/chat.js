// The page is drawn from `turns`, and each request is built from them too, so the model gets what is shown.

import { ApiError, chat, modelName } from "./api.js";
import { render, setText } from "./markdown.js";

const PAINT_MS = 50;  // a layout for each token could not keep up
const DOUBLE_TAP_MS = 400;
const SHORTEST_TIMING_S = 0.1;  // chunks that arrive together say nothing of the speed
const NEAR_END_PX = 40;
const SAVED_FIELDS = ["prompt", "system", "temperature", "effort", "key"];

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
// A turn is { question, reasoning, answer, speed, error, state }, and its state "running", "done" or "stopped".
let turns = [];
let running = null;  // the AbortController of the last turn, while it runs

// The chat lives in the tab's own storage: it survives a reload, and two tabs do not share it.

function save() {
  const fields = Object.fromEntries(SAVED_FIELDS.map((id) => [id, $(id).value]));
  try {
    sessionStorage.setItem("minimoe", JSON.stringify({ turns, fields }));
    $("notice").textContent = "";
  } catch {
    $("notice").textContent = "The browser cannot store this chat, so a reload would lose it.";
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem("minimoe"));
    for (const id of SAVED_FIELDS) $(id).value = saved.fields[id];
    turns = saved.turns.map((turn) => (turn.state === "running" ? { ...turn, state: "stopped" } : turn));
  } catch {
    return;  // nothing was saved, or the browser forbids it
  }
  for (const turn of turns) paint(turn, addView(turn));
  scrollToEnd();
}

// Drawing

function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

function addView(turn) {
  const view = $("turn").content.firstElementChild.cloneNode(true);
  view.querySelector(".user").textContent = turn.question;
  for (const part of view.querySelectorAll(".reasoning, .speed, .error")) part.append("");
  return $("log").appendChild(view);
}

function paint(turn, view) {
  const part = (selector) => view.querySelector(selector);
  const active = turn.state === "running";
  view.ariaBusy = active;
  part("details").hidden = !turn.reasoning;
  setText(part(".reasoning").firstChild, turn.reasoning);
  render(part(".answer"), turn.answer);
  part(".waiting").hidden = !active || Boolean(turn.reasoning || turn.answer);
  setText(part(".error").firstChild, turn.error);
  setText(part(".speed").firstChild, [turn.speed, turn.state === "stopped" && "stopped"].filter(Boolean).join(" · "));
  part(".left-out").hidden = active || Boolean(turn.answer);
  part(".retry").hidden = active || Boolean(turn.answer && !turn.error);
}

/** Paints, and keeps the end in view unless the reader has scrolled away from it. */
function follow(turn, view) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  paint(turn, view);
  if (atEnd || turn.error) scrollToEnd();
}

function setRunning(controller) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (onButton) $("prompt").focus();  // at any other time, that would take a selection away
}

// Asking

function request(question) {
  const system = $("system").value;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns.filter((turn) => turn.answer)) {  // the others are marked as left out
    messages.push({ role: "user", content: turn.question }, { role: "assistant", content: turn.answer });
  }
  return {
    messages: [...messages, { role: "user", content: question }],
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    reasoning_effort: $("effort").value || null,
  };
}

async function receive(turn, signal) {
  let first = null;
  for await (const { choices: [choice], usage } of chat(request(turn.question), key(), signal)) {
    turn.reasoning += choice.delta.reasoning ?? "";
    turn.answer += choice.delta.content ?? "";
    const tokens = usage.completion_tokens;
    first ??= { tokens, time: performance.now() };
    const seconds = (performance.now() - first.time) / 1000;
    turn.speed = tokens === 1 ? "1 token" : `${tokens} tokens`;
    if (seconds > SHORTEST_TIMING_S) turn.speed += ` · ${((tokens - first.tokens) / seconds).toFixed(1)} tokens/s`;
    if (choice.finish_reason === "length") turn.speed += " · the context is full";
  }
}

async function ask(question) {
  const turn = { question, reasoning: "", answer: "", speed: "", error: "", state: "running" };
  const view = addView(turn);
  const controller = new AbortController();
  turns.push(turn);
  if ($("prompt").value === question) $("prompt").value = "";
  setRunning(controller);
  paint(turn, view);
  scrollToEnd();
  save();
  const painter = setInterval(follow, PAINT_MS, turn, view);
  try {
    await receive(turn, controller.signal);
    turn.state = "done";
    if (!$("key-form").hidden || !$("model").title) connect();
  } catch (error) {
    turn.state = controller.signal.aborted ? "stopped" : "done";
    if (turn.state === "done") fail(turn, error);
  }
  clearInterval(painter);
  setRunning(null);
  follow(turn, view);
  save();
}

function fail(turn, error) {
  turn.error = error instanceof ApiError ? error.message : "The server's answer could not be read.";
  if (!turn.answer) $("prompt").value ||= turn.question;
  if (error.status === 401) askForKey();
}

function settingsAreValid() {
  if ($("settings").checkValidity()) return true;
  showSettings(true);
  return $("settings").reportValidity();
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("show-settings").ariaExpanded = shown;
}

// The API key

function askForKey() {
  $("key-form").hidden = false;
  $("key").ariaInvalid = Boolean(key());
  $("key-error").textContent = key() ? "That key was not accepted" : "";
  $("key").focus();
}

async function connect() {
  try {
    $("model").textContent = $("model").title = await modelName(key());
    if ($("key-form").contains(document.activeElement)) $("prompt").focus();
    $("key-form").hidden = true;
  } catch (error) {
    if (error.status === 401) askForKey();
    else $($("key-form").hidden ? "model" : "key-error").textContent = error.message;
  }
}

// Events

async function copy(button) {
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {  // there is no such API on plain HTTP, but for localhost
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// Stop takes the place of Send and the reverse, so a double click's second half would undo its first.
let lastTap = -Infinity;
function isRepeat(event) {
  const quickTap = event.pointerType === "touch" && event.timeStamp - lastTap < DOUBLE_TAP_MS;
  lastTap = event.timeStamp;
  return event.detail > 1 || quickTap;
}

$("send").onclick = (event) => {
  if (isRepeat(event)) event.preventDefault();
};
$("stop").onclick = (event) => {
  if (!isRepeat(event)) running?.abort();
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  if (!running && $("prompt").value.trim() && settingsAreValid()) ask($("prompt").value);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("form").requestSubmit();
};
$("log").onclick = ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.matches(".retry") && !running && settingsAreValid()) {
    $("log").lastChild.remove();
    ask(turns.pop().question);
    $("prompt").focus();
  }
};
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("prompt").focus();
  save();
};
$("show-settings").onclick = () => showSettings($("settings").hidden);
$("settings").onsubmit = (event) => event.preventDefault();
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
$("key").onchange = connect;
addEventListener("change", save);
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);  // a phone may drop a hidden tab without a word

restore();
connect();
