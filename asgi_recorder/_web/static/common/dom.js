// The only way that elements are made. A string child becomes a text node, so recorded text is never parsed.

export const byId = (id) => document.getElementById(id);

/** `h("p.note", {title}, ...children)`. The attributes are optional; null, false and "" children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  return build(element, rest);
}

export function svg(tag, ...rest) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);
}

export const icon = (name) => svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `#icon-${name}` }));

export function button(selector, label, onClick) {
  const element = h(`button${selector}`, label);
  element.onclick = onClick;
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren();
  return build(element, [{}, children]);
}

/** Leaves equal text alone, which keeps a selection in it and keeps a live region quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Shows a dialog, and resolves to the value of the button that closed it; "" if it was dismissed. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.onclick = ({ target }) => {
    const chosen = target.closest("button[value]");
    if (chosen) dialog.close(chosen.value);
  };
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

function build(element, rest) {
  const hasAttributes = rest[0] != null && Object.getPrototypeOf(rest[0]) === Object.prototype;
  for (const [name, value] of Object.entries(hasAttributes ? rest.shift() : {})) {
    if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of rest.flat(Infinity)) {
    if (child != null && child !== false && child !== "") element.append(child);
  }
  return element;
}
