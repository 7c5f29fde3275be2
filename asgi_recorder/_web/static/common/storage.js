// What the browser remembers. Keys include the page's path, since one origin can hold several recorders.

function area(name) {
  const keyOf = (key) => `asgi-recorder:${location.pathname}:${key}`;
  return {
    get(key) {
      try {
        return window[name].getItem(keyOf(key));
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        if (value) window[name].setItem(keyOf(key), value);
        else window[name].removeItem(keyOf(key));
      } catch {
        // Storage is blocked or full. The page works without it.
      }
    },
  };
}

export const thisTab = area("sessionStorage");
export const thisBrowser = area("localStorage");
