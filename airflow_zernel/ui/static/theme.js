// The page is a frame inside Airflow's, of the same origin, and borrows its colours and type. page.css has stand-ins.

const PALETTES = ["queued", "deferred", "running", "up_for_retry", "upstream_failed", "success", "failed"];
const COLOURS = [
  ...["bg", "bg-muted", "fg", "fg-muted", "fg-info", "border"],
  ...PALETTES.flatMap((palette) => [`${palette}-solid`, `${palette}-contrast`]),
];

export function followTheme(onChange) {
  const airflow = window.parent.document;
  const own = document.documentElement.style;

  function copy() {
    const source = window.parent.getComputedStyle(airflow.body);
    own.colorScheme = airflow.documentElement.classList.contains("dark") ? "dark" : "light";
    own.fontFamily = source.fontFamily;
    for (const name of COLOURS) own.setProperty(`--${name}`, source.getPropertyValue(`--chakra-colors-${name}`));
  }

  if (window.parent === window) return;
  copy();
  const observer = new MutationObserver(() => (copy(), onChange()));
  observer.observe(airflow.documentElement, { attributeFilter: ["class"] });
  addEventListener("pagehide", () => observer.disconnect());
}

// A canvas cannot use a CSS variable, so have the browser resolve it.
export function colour(name) {
  const probe = document.head;
  probe.style.color = `var(--${name})`;
  return getComputedStyle(probe).color;
}
