"use strict";
// Progressive enhancement: keyboard shortcuts, chart tooltips and auto-submitting filters.

// A shortcut clicks the element whose data-key attribute matches the key.
document.addEventListener("keydown", (event) => {
  const isTextInput = event.target.matches("textarea, select, input:not([type=radio])");
  const shouldBlur = event.key === "Escape" || (event.key === "Enter" && event.target.matches(".note-input"));
  if (isTextInput && shouldBlur) return event.target.blur();
  // Ignore auto-repeat, which would label consecutive items.
  if (isTextInput || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = document.querySelector(`[data-key="${CSS.escape(event.key.toLowerCase())}"]`);
  if (!target) return;
  event.preventDefault();
  const editor = target.matches("summary") && target.parentElement.querySelector("textarea");
  if (editor) target.parentElement.open = true;
  else target.click();
  if (editor || target.matches(".note-input")) (editor || target).focus();
});

for (const form of document.querySelectorAll("form[data-auto-submit]")) {
  form.addEventListener("change", ({ target }) => target.matches("select") && form.requestSubmit());
  // After Back, a browser restores the values that the user chose last, which describe the next page and not this one.
  form.autocomplete = "off";
  addEventListener("pageshow", ({ persisted }) => persisted && form.reset());
}

// Native tooltips are delayed, and unavailable on touch screens.
const tooltip = Object.assign(document.createElement("div"), { className: "tooltip", hidden: true });
document.body.append(tooltip);
for (const title of document.querySelectorAll(".plot title")) {
  title.parentElement.dataset.tooltip = title.textContent;
  title.remove();
}
for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, ({ target, clientX, clientY }) => {
    tooltip.hidden = !target.dataset?.tooltip;
    if (tooltip.hidden) return;
    tooltip.textContent = target.dataset.tooltip;
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.max(4, Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${Math.max(4, clientY - tooltip.offsetHeight - 12)}px`;
  });
}
document.addEventListener("scroll", () => (tooltip.hidden = true));
