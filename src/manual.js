// The pages link to each other as files in docs/. Here each is a module, and other files are absent.
for (const link of document.querySelectorAll(".docblock a[href]")) {
  const [, file, anchor] = link.getAttribute("href").match(/^([^:#]*\.(?:md|rs|py))(#.*)?$/) ?? [];
  const page = file?.slice(0, -3).replaceAll("-", "_");
  const pages = ["api", "building", "candle", "context_parallelism", "launching", "masks", "migrating", "tch", "training"];
  if (pages.includes(page)) link.href = `../${page}/index.html${anchor ?? ""}`;
  else if (file) link.replaceWith(...link.childNodes);
}
