// Builds dist/firstfault-TARGET.vsix for this platform, for the targets that are named, or for `all`.

import { execFileSync, execSync, spawnSync } from "node:child_process";
import console from "node:console";
import { cpSync, existsSync, mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import path from "node:path";
import { performance } from "node:perf_hooks";
import process from "node:process";
import { fileURLToPath, URL } from "node:url";

const ALL_TARGETS = ["linux-x64", "linux-arm64", "darwin-arm64", "win32-x64"];
const MAX_BYTES = 30_000_000;
const COPIED = {
  "package.json": "package.json",
  LICENSE: "LICENSE",
  "extension/media": "extension/media",
  "extension/walkthrough": "extension/walkthrough",
  "extension/python/entry.py": "python/entry.py",
};

process.chdir(fileURLToPath(new URL("../..", import.meta.url)));
if (!existsSync("node_modules/@vscode/vsce")) {
  execSync("npm ci --no-audit --no-fund", { stdio: "inherit" });
}
const esbuild = await import("esbuild");
const vsce = await import("@vscode/vsce");
// vsce's scan for secrets profiles itself, and searches all its earlier marks at each new one. That takes minutes.
performance.mark = () => {};

const named = process.argv.slice(2).flatMap((name) => (name === "all" ? ALL_TARGETS : [name]));
for (const target of named.length > 0 ? named : [`${process.platform}-${process.arch}`]) {
  await build(target);
}

async function build(target) {
  const stage = path.resolve("build", "vsix", target);
  rmSync(stage, { recursive: true, force: true });
  for (const [source, destination] of Object.entries(COPIED)) {
    cpSync(source, path.join(stage, destination), { recursive: true });
  }
  writeFileSync(path.join(stage, "README.md"), listingPage());
  writeFileSync(path.join(stage, ".vscodeignore"), "**/__pycache__/**\n");
  await esbuild.build({
    entryPoints: ["extension/src/extension.ts"],
    outfile: path.join(stage, "dist", "extension.js"),
    bundle: true,
    minify: true,
    platform: "node",
    target: "node20",
    external: ["vscode"],
  });
  const folders = [path.join(stage, "python", "libraries"), path.resolve("build", "wheels")];
  execFileSync(findPython(), ["extension/scripts/bundle_libraries.py", target, ...folders], { stdio: "inherit" });

  const packagePath = path.resolve("dist", `firstfault-${target}.vsix`);
  mkdirSync("dist", { recursive: true });
  await vsce.createVSIX({
    cwd: stage,
    packagePath,
    target,
    dependencies: false,
    allowMissingRepository: true,
  });
  if (statSync(packagePath).size > MAX_BYTES) {
    fail(`${packagePath} is larger than ${MAX_BYTES / 1e6} MB.`);
  }
}

/** VS Code and its marketplaces show only hosted images. Without a host, none is better than a broken one. */
function listingPage() {
  const page = readFileSync("extension/README.md", "utf8").replace(/^# .*\s+/, ""); // the page has its own title
  const hosted = process.env.FIRSTFAULT_IMAGES_URL?.replace(/\/$/, "");
  return hosted ? page.replaceAll("../docs/images", hosted) : page.replace(/^!\[.*\)\r?\n\r?\n/gm, "");
}

function findPython() {
  const check = ["-c", "import pip, sys; sys.exit(sys.version_info < (3, 10))"];
  const names = [".venv/bin/python", ".venv/Scripts/python.exe", "python3", "python", "py"];
  return names.find((name) => spawnSync(name, check).status === 0) ?? fail("The build needs Python 3.10+ with pip.");
}

function fail(message) {
  console.error(message);
  process.exit(1);
}
