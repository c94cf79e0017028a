// Files that go with a message.

import { el, icon, iconButton } from "./dom.js";

const MAX_BYTES = 50 * 1024 * 1024;

export async function readAttachment(file) {
  if (!/^(image\/|application\/pdf$)/.test(file.type)) throw new Error(`${file.name} is not an image or a PDF.`);
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over 50 MiB, the most that the console sends.`);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
  return { media_type: file.type, name: file.name, data: url.slice(url.indexOf(",") + 1) };
}

/** Only an image whose bytes the page holds is shown: one at a URL is never fetched. */
export function fileChip({ name, media_type, data }, remove) {
  const isShown = data && media_type.startsWith("image/");
  return el(
    "span.file",
    {},
    isShown ? el("img", { src: `data:${media_type};base64,${data}`, alt: "" }) : icon("clip"),
    el("span", {}, name || media_type),
    remove && iconButton("close", `Remove ${name}`, remove),
  );
}
