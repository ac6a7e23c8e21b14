// Loads deploy/ folders with transformers.js, and compares their answers with those that in_python.py has left.
import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { env, pipeline } from "@huggingface/transformers";

env.allowRemoteModels = false;
const root = resolve(process.argv[2]);
const read = (path) => JSON.parse(readFileSync(resolve(root, path)));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const expected = read("expected.json");

for (const name of ["encoder", "pruned-encoder"]) {
  const encode = await pipeline("feature-extraction", resolve(root, name, "deploy"));
  const found = (await encode(expected.texts, { pooling: "mean", normalize: true })).tolist();
  const cosine = mean(found.map((row, n) => row.reduce((sum, value, i) => sum + value * expected[name][n][i], 0)));
  const reported = read(`${name}/report.json`).compressed.cosine;
  console.log(`${name}, transformers.js: cosine ${cosine.toFixed(4)}, and ${reported.toFixed(4)} in the report`);
  if (!(1 - cosine <= 2 * (1 - reported))) process.exitCode = 1;
}

const classify = await pipeline("text-classification", resolve(root, "classifier", "deploy"));
const changed = mean((await classify(expected.texts)).map((answer, n) => answer.label !== expected.classifier[n]));
const report = read("classifier/report.json");
const reported = report.changed.count / report.examples;
const percent = (share) => `${Math.round(100 * share)}%`;
console.log(`classifier, transformers.js: ${percent(changed)} of the answers change, and ${percent(reported)} in the report`);
if (!(changed <= reported + 0.2)) process.exitCode = 1;

const speech = new Float32Array(new Uint8Array(readFileSync(resolve(root, "speech.f32"))).buffer);
for (const [name, task, input] of [
  ["decoder", "text-generation", "The capital of France is"],
  ["speech", "automatic-speech-recognition", speech],
  ["text-to-text", "text2text-generation", "Translate to German: The house is old."],
]) {
  const generate = await pipeline(task, resolve(root, name, "deploy"));
  const result = await generate(input, { max_new_tokens: 24, do_sample: false });
  const text = result.text ?? result[0].generated_text;
  console.log(`${name}, transformers.js: ${JSON.stringify(text)}`);
  if (!text.toLowerCase().includes(expected[name])) process.exitCode = 1;
}
