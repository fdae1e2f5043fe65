// The browser's half of editor.py. Text that differs from the file is a draft, which localStorage keeps until it is
// saved or dropped. All tabs share that one draft of a file.
import * as CM from "nicegui-codemirror";

const ANSWER_SECONDS = 60;
// A preview travels over the page's websocket, which takes a megabyte at most.
const LONGEST_PREVIEW = 150_000;
const NO_ANSWER = "The workbench did not answer.";

export default {
  template: `
    <div class="editor" :class="{completing: completions && isOpen}">
      <div class="line editor-bar">
        <div class="strong clip" :title="file">{{ file }}</div>
        <div class="grow"><span v-if="isOpen" role="status" class="tag" :class="tone">{{ state }}</span></div>
        <template v-if="isOpen">
          <q-btn v-if="isChanged" flat no-caps label="Revert" title="Go back to the saved file" @click="revert" />
          <q-btn v-if="previewing" v-bind="plain" icon="stop" label="Cancel" @click="send('cancel')" />
          <q-btn v-else-if="isSql" v-bind="plain" icon="play_arrow" label="Preview" title="Ctrl-Enter" @click="preview" />
          <q-btn v-bind="plain" icon="rule" label="Validate" @click="send('validate', isChanged)" />
          <q-btn v-if="resumable" v-bind="plain" icon="redo" :label="isChanged ? 'Save and resume' : 'Resume'"
                 @click="resume" />
          <q-btn unelevated no-caps color="primary" icon="save" label="Save" title="Ctrl-S" @click="save()" />
        </template>
      </div>
      <div v-if="error" role="alert" class="note bad line">
        <div class="grow">{{ error }}</div>
        <template v-if="isConflict">
          <q-btn v-bind="plain" label="Drop my changes and reload" @click="revert" />
          <q-btn v-bind="plain" label="Overwrite it with mine" @click="save(true)" />
        </template>
      </div>
      <div v-if="isUnkept" class="note warn">The browser cannot keep this much unsaved text. Save it before you leave.</div>
      <div v-if="otherDrafts.length" class="note warn small line wrap">Also not saved:
        <a v-for="other in otherDrafts" :href="'?file=' + encodeURIComponent(other)">{{ other }}</a>
      </div>
      <div ref="text" class="editor-text" :class="{loading: !isOpen && !error, choosing: isChoosing}"></div>
      <slot />
    </div>`,
  props: {
    file: String,
    folder: String,
    language: String,
    line: Number,
    resumable: Boolean,
    previewing: Boolean,
    completions: Array,
  },
  emits: ["preview", "cancel", "validate", "resume"],
  data: () => ({
    plain: { outline: true, noCaps: true, color: "primary" },
    isOpen: false,
    isChanged: false,
    isConflict: false,
    isUnkept: false,
    isChoosing: false,
    saves: 0,
    error: "",
    otherDrafts: [],
  }),
  computed: {
    isSql() {
      return this.language === "SQL";
    },
    state() {
      return this.saves ? "Saving…" : this.isChanged ? "Not saved" : "Saved";
    },
    tone() {
      return this.saves ? "busy" : this.isChanged ? "warn" : "fine";
    },
    draftPrefix() {
      return `suture-draft/${this.folder}/`;
    },
  },
  async mounted() {
    this.marking = new CM.Compartment();
    this.listDrafts();
    const stored = await this.request("GET");
    const draft = JSON.parse(localStorage.getItem(this.draftPrefix + this.file));
    this.error = stored.error ?? "";
    if (stored.error && !draft) return;
    // `saved` is what the file is known to hold, or null. `fingerprint` is of the version that the edits began from.
    this.saved = stored.error ? null : asText(stored.text);
    this.fingerprint = draft && draft.text !== stored.text ? draft.fingerprint : stored.fingerprint;
    const language = await CM.languages.find((each) => each.name === this.language).load();
    const doc = draft?.text ?? stored.text;
    this.view = new CM.EditorView({ doc, parent: this.$refs.text, extensions: this.extensions(language) });
    this.isOpen = true;
    this.keepDraft();
    this.markLine();
    this.listen();
  },
  methods: {
    extensions(language) {
      const keys = [
        { key: "Enter", run: (view) => this.isListOpen() && !this.isChoosing && CM.insertNewlineAndIndent(view) },
        { key: "Tab", run: this.acceptCompletion },
        { key: "Ctrl-Space", run: () => this.beginChoosing(true) },
        ...["ArrowDown", "ArrowUp"].map((key) => ({ key, run: () => this.beginChoosing(this.isListOpen()) })),
        { key: "Mod-Enter", run: () => this.isSql && (this.preview(), true) },
      ];
      return [
        // These come before basicSetup, whose own Enter accepts whichever completion is first.
        CM.Prec.highest(CM.keymap.of(keys)),
        CM.basicSetup,
        CM.keymap.of([CM.indentWithTab]),
        CM.themes.githubLight,
        language,
        this.language === "JSON" ? [] : CM.EditorView.lineWrapping,
        this.marking.of([]),
        CM.EditorState.languageData.of(() => [{ autocomplete: this.complete }]),
        CM.EditorView.contentAttributes.of({ "aria-label": this.file }),
        CM.EditorView.updateListener.of((update) => {
          if (update.docChanged || update.selectionSet) this.isChoosing = false;
          if (update.docChanged) this.keepDraft();
        }),
      ];
    },
    listen() {
      addEventListener("keydown", (event) => {
        if (!(event.ctrlKey || event.metaKey) || event.altKey || event.key?.toLowerCase() !== "s") return;
        event.preventDefault();
        this.save();
      });
      addEventListener("storage", this.followOtherTab);
      addEventListener("focus", this.followDisk);
      // A draft comes back on this page, so a reload or another file needs no question.
      let isStaying = false;
      window.navigation?.addEventListener("navigate", (event) => {
        isStaying = !event.destination.sameDocument && new URL(event.destination.url).pathname === location.pathname;
      });
      addEventListener("beforeunload", (event) => {
        if (this.isUnkept || (!isStaying && (this.isChanged || this.otherDrafts.length))) event.preventDefault();
        isStaying = false;
      });
    },
    markLine() {
      if (!(this.line > 0 && this.line <= this.view.state.doc.lines)) return;
      const { from } = this.view.state.doc.line(this.line);
      const field = CM.StateField.define({
        create: () => CM.Decoration.set(CM.Decoration.line({ class: "pointed-at" }).range(from)),
        update: (marks, transaction) => marks.map(transaction.changes),
        provide: (self) => CM.EditorView.decorations.from(self),
      });
      const effects = [this.marking.reconfigure(field), CM.EditorView.scrollIntoView(from, { y: "center" })];
      this.view.dispatch({ effects, selection: { anchor: from } });
      this.view.focus();
    },

    // The file and its draft.

    async request(method, query = {}, body) {
      try {
        const address = `/file?${new URLSearchParams({ file: this.file, ...query })}`;
        const response = await fetch(address, { method, body, signal: AbortSignal.timeout(ANSWER_SECONDS * 1000) });
        return response.ok ? await response.json() : { error: await response.text() };
      } catch {
        return { error: NO_ANSWER };
      }
    },
    keepDraft() {
      const key = this.draftPrefix + this.file;
      const { doc } = this.view.state;
      this.isChanged = !this.saved?.eq(doc);
      this.isUnkept = false;
      if (this.isFollowing) return;
      try {
        if (this.isChanged) localStorage.setItem(key, JSON.stringify({ text: `${doc}`, fingerprint: this.fingerprint }));
        else localStorage.removeItem(key);
      } catch {
        this.isUnkept = true;
      }
    },
    listDrafts() {
      const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.draftPrefix));
      this.otherDrafts = keys.map((key) => key.slice(this.draftPrefix.length)).filter((file) => file !== this.file);
    },
    // Saves go one after another, because each needs the fingerprint that the one before it was given.
    async save(overwrite = false) {
      this.saves += 1;
      await (this.saving = Promise.resolve(this.saving).then(() => this.write(overwrite)));
      this.saves -= 1;
    },
    async write(overwrite) {
      const { doc } = this.view.state;
      const answer = await this.request("PUT", { fingerprint: this.fingerprint ?? "", overwrite }, `${doc}`);
      this.isConflict = Boolean(answer.isConflict);
      this.error = answer.error ? `${answer.error} Your text is still here.` : "";
      // After a request that got no answer, the file may hold either text.
      this.saved = answer.error ? null : doc;
      if (!answer.error) {
        this.fingerprint = answer.fingerprint;
        this.view.dispatch({ effects: this.marking.reconfigure([]) });
      }
      this.keepDraft();
    },
    // The text is replaced by an ordinary change, so Ctrl-Z brings it back.
    show(text, fingerprint) {
      const { doc } = this.view.state;
      this.fingerprint = fingerprint;
      if (text !== `${doc}`) this.view.dispatch({ changes: { from: 0, to: doc.length, insert: text } });
      this.keepDraft();
    },
    async revert() {
      const stored = await this.request("GET");
      this.error = stored.error ?? "";
      this.isConflict = false;
      if (stored.error) return;
      this.saved = asText(stored.text);
      this.show(stored.text, stored.fingerprint);
    },
    // Learns what the file holds now, and shows that unless there is text here to lose.
    async followDisk() {
      const { saved } = this;
      const stored = await this.request("GET");
      if (stored.error || this.saves || saved !== this.saved) return;
      this.saved = asText(stored.text);
      const hasDraft = this.isChanged || localStorage.getItem(this.draftPrefix + this.file);
      if (!hasDraft || this.saved.eq(this.view.state.doc)) this.show(stored.text, stored.fingerprint);
    },
    async followOtherTab(event) {
      this.listDrafts();
      if (event.key !== this.draftPrefix + this.file || this.isUnkept) return;
      const draft = JSON.parse(event.newValue);
      if (!draft) return this.revert();
      this.isFollowing = true;
      this.show(draft.text, draft.fingerprint);
      this.isFollowing = false;
    },

    // What the page does.

    send(event, value) {
      const isConnected = window.socket.connected;
      if (!this.isConflict) this.error = isConnected ? "" : "The page has lost its connection. Try again, or reload it.";
      if (isConnected) this.$emit(event, value ?? null);
    },
    preview() {
      const { doc, selection } = this.view.state;
      const { from, to, empty } = selection.main;
      const text = empty ? `${doc}` : doc.sliceString(from, to);
      const line = doc.lineAt(from).number;
      if (text.length > LONGEST_PREVIEW) this.error = "This is too long to preview. Select a shorter statement.";
      else this.send("preview", empty ? { text, line: 1, cursor_line: line } : { text, line });
    },
    async resume() {
      if (this.isChanged || this.saves) await this.save();
      if (!this.isChanged) this.send("resume");
    },

    // Completions. Enter accepts one only after Ctrl-Space or an arrow key has shown that the user wants one.

    isListOpen() {
      return Boolean(this.$refs.text.querySelector(".cm-tooltip-autocomplete"));
    },
    beginChoosing(isChoosing) {
      this.isChoosing = isChoosing;
      return false;
    },
    // The library's bundle does not export its command for this, but a click on an option runs it.
    acceptCompletion() {
      const option = this.$refs.text.querySelector(".cm-tooltip-autocomplete [aria-selected]");
      option?.dispatchEvent(new MouseEvent("mousedown", { bubbles: true, cancelable: true }));
      return Boolean(option);
    },
    complete(at) {
      const options = Vue.toRaw(this.completions) ?? [];
      const word = at.matchBefore(/(?:(?:source|target|vocab)\.)?[\p{L}\p{N}_]*/u);
      const isProse = (this.isSql ? /Comment|String/ : /Comment/).test(CM.syntaxTree(at.state).resolve(at.pos, -1).name);
      if (!at.explicit && (isProse || !word.text)) return null;
      const before = at.state.sliceDoc(Math.max(word.from - 8, 0), word.from);
      const quote = before.match(/(source\.|target\.|vocab\.)?["'`]$/);
      if (!quote || word.text.includes(".")) return { from: word.from, options };
      const named = options.filter((each) => each.label.startsWith(quote[1] ?? ""));
      return { from: word.from, options: named.map((each) => ({ ...each, apply: each.name })) };
    },
  },
};

function asText(text) {
  return CM.Text.of(text.split("\n"));
}
