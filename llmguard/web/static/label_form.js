"use strict";
// The state of the label and vote forms: unsaved drafts, saving without leaving the page, and the submit delay.
{
  const DRAFT_PREFIX = "llmguard:draft:";
  const DELAY_KEY = "llmguard:delay";
  const DRAFT_FIELDS = ["score", "note", "correction", "category"];
  // A submission this soon after the previous one, or after its next item appears, is a repeated key or click.
  const SUBMIT_DELAY_MS = 500;
  const SAVE_TIMEOUT_MS = 20_000;
  const ERRORS_BY_STATUS = {
    401: "you are signed out. Reload the page and sign in; your text is kept",
    403: "the form has expired. Reload the page; your text is kept",
    404: "this item has expired or was erased",
    413: "the text is too long",
  };

  // sessionStorage throws if it is disabled or full. The form then works without drafts.
  const callStorage = (callback) => {
    try {
      return callback(sessionStorage);
    } catch {
      return null;
    }
  };
  const readDraft = (key) => callStorage((storage) => JSON.parse(storage.getItem(key)));
  const deleteDraft = (key) => callStorage((storage) => storage.removeItem(key));
  const delayNextPage = () => callStorage((storage) => storage.setItem(DELAY_KEY, "1"));

  let blockedUntil = callStorage((storage) => storage.getItem(DELAY_KEY)) ? performance.now() + SUBMIT_DELAY_MS : 0;
  callStorage((storage) => storage.removeItem(DELAY_KEY));
  // While a save or a navigation is pending, a key is meant for a page that is not shown yet.
  let isBusy = false;
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  for (const link of document.querySelectorAll("a[data-key=u]")) {
    link.addEventListener("click", (event) => (isBusy ||= !(event.ctrlKey || event.metaKey || event.shiftKey)));
  }

  const blockEarlySubmit = (event) => {
    const isBlocked = isBusy || performance.now() < blockedUntil;
    event.target.querySelector(".repeat-notice").hidden = !isBlocked;
    if (isBusy) delayNextPage();
    if (isBlocked) {
      blockedUntil = performance.now() + SUBMIT_DELAY_MS;
      event.preventDefault();
    }
    return isBlocked;
  };

  // Return the server's `location` of the next page, or an `error`.
  const postForm = async (form, submitter) => {
    try {
      const response = await fetch(form.action, {
        method: "POST",
        body: new URLSearchParams(new FormData(form, submitter)),
        headers: { Accept: "application/json" },
        signal: AbortSignal.timeout(SAVE_TIMEOUT_MS),
      });
      if (response.headers.get("Content-Type") === "application/json") return await response.json();
      return { error: ERRORS_BY_STATUS[response.status] ?? `the server answered ${response.status}. Try again` };
    } catch {
      return { error: "the server did not answer. Your text is kept: try again, or reload the page" };
    }
  };

  const initializeLabelForm = (form) => {
    const { call_id: itemIdInput, own_label_count: labelCountInput, correction: editor, note } = form.elements;
    const draftKey = DRAFT_PREFIX + itemIdInput.value;
    const editorPanel = editor.closest("details");
    const errorNotice = form.querySelector(".save-error");
    let isSaved = false;

    const showError = (message) => Object.assign(errorNotice, { textContent: `Not saved: ${message}.`, hidden: false });
    const isCorrectionChanged = () => editor.value !== editor.defaultValue.replace(/\r\n?/g, "\n");
    const saveDraft = () => {
      if (isSaved) return;
      const draft = {
        fields: Object.fromEntries(DRAFT_FIELDS.map((name) => [name, form.elements[name].value])),
        hasText: isCorrectionChanged() || note.value !== note.defaultValue,
        focusedName: [editor, note].find((field) => field === document.activeElement)?.name,
        cursor: document.activeElement.selectionStart,
        labelCount: labelCountInput.value,
      };
      callStorage((storage) => storage.setItem(draftKey, JSON.stringify(draft)));
    };

    const restoreDraft = (draft) => {
      const isUnsaved = DRAFT_FIELDS.some((name) => form.elements[name].value !== draft.fields[name]);
      if (!isUnsaved) return deleteDraft(draftKey);
      for (const name of DRAFT_FIELDS) form.elements[name].value = draft.fields[name];
      labelCountInput.value = draft.labelCount; // The server then detects a label that was saved after the draft.
      editorPanel.open ||= isCorrectionChanged() || draft.focusedName === editor.name;
      const field = form.elements[draft.focusedName];
      field?.focus();
      field?.setSelectionRange(draft.cursor, draft.cursor);
    };

    const draft = readDraft(draftKey);
    if (draft) restoreDraft(draft);
    form.addEventListener("input", saveDraft);
    // Leaving a field must be recorded too, or a key meant as a shortcut would be typed after a reload.
    addEventListener("pagehide", () => readDraft(draftKey) && saveDraft());

    form.addEventListener("submit", async (event) => {
      if (blockEarlySubmit(event)) return;
      event.preventDefault();
      isBusy = true;
      const result = await postForm(form, event.submitter);
      if (result.location) {
        isSaved = true;
        if (event.submitter.value !== "skip") deleteDraft(draftKey);
        if (!result.location.includes("saved=")) delayNextPage();
        return location.assign(result.location);
      }
      isBusy = false;
      blockedUntil = 0;
      callStorage((storage) => storage.removeItem(DELAY_KEY));
      form.querySelector(".repeat-notice").hidden = true;
      showError(result.error);
      if (result.own_label_count === undefined) return;
      // After a refusal, the next keys continue the correction, and must not be taken as shortcuts.
      const isStale = labelCountInput.value !== String(result.own_label_count);
      labelCountInput.value = result.own_label_count;
      if (!isStale && (editorPanel.open ||= isCorrectionChanged())) editor.focus();
    });

    document.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.repeat) return;
      event.preventDefault();
      const isEditing = isCorrectionChanged() || editorPanel.open;
      const button = form.querySelector(isEditing ? "button[value=edit]" : ".keep-decision");
      if (button) return form.requestSubmit(button);
      note.blur();
      showError("choose a label: A approves, and F, I, W or T rejects");
    });
  };

  // The queue may not show a draft's item again, for example after its lease expired and another reviewer took it.
  const listOtherDrafts = (notice, currentItemId) => {
    const keys = callStorage(Object.keys) ?? [];
    for (const key of keys.filter((name) => name.startsWith(DRAFT_PREFIX) && name !== DRAFT_PREFIX + currentItemId)) {
      const draft = readDraft(key);
      if (!draft?.hasText) continue;
      const href = `/review/items/${encodeURIComponent(key.slice(DRAFT_PREFIX.length))}?from=queue`;
      const title = draft.fields.note || draft.fields.correction;
      const link = Object.assign(document.createElement("a"), { href, title, textContent: "Open it" });
      const button = Object.assign(document.createElement("button"), { textContent: "Discard it" });
      button.addEventListener("click", () => {
        deleteDraft(key);
        link.remove();
        button.remove();
        notice.hidden = notice.childElementCount === 0;
      });
      notice.append(link, button);
      notice.hidden = false;
    }
  };

  const labelForm = document.getElementById("label-form");
  if (labelForm) initializeLabelForm(labelForm);
  document.querySelector(".routing-reason details")?.addEventListener("toggle", ({ target }) => {
    (target.open ? target : labelForm).scrollIntoView({ block: "nearest" });
  });
  const draftNotice = document.querySelector(".unsaved-drafts");
  if (draftNotice) listOtherDrafts(draftNotice, labelForm?.elements.call_id.value);
  document.getElementById("vote-form")?.addEventListener("submit", (event) => {
    if (blockEarlySubmit(event)) return;
    isBusy = true;
    delayNextPage();
  });
  document.querySelector("form[action='/sign-out']")?.addEventListener("submit", () => callStorage((storage) => storage.clear()));
}
