// The server's HTTP API. Every failure is an `ApiError` whose message is fit to show, or an abort.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const LOST = "The connection to the server was lost.";

function explain(error, status) {
  if (status === 401) return "This server needs its API key. Enter it above.";
  if (error?.code === "context_length_exceeded") {
    return "This chat is too long for the model. Send something shorter, or start a new chat.";
  }
  if (!error?.message) return `The server answered with the error ${status}.`;
  return `The server could not answer: ${error.message}`;
}

/** Awaits a step on the network, for which browsers have only vague words of their own. */
async function orElse(message, step) {
  try {
    return await step;
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(message);
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and `fetch` refuses any character that is not one.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await orElse("The server cannot be reached. Is it running?", fetch(path, { ...options, headers }));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(explain(body?.error, response.status), response.status);
}

export async function modelName(key) {
  const response = await call("v1/models", key);
  return (await orElse(LOST, response.json())).data[0].id;
}

/** Yields the chunks of a chat completion. */
export async function* chat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { continuous_usage_stats: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await orElse(LOST, reader.read());
    if (done) throw new ApiError(LOST);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(explain(chunk.error));
      yield chunk;
    }
  }
}
