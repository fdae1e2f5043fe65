// The browser's half of card.py. Keys, focus and the chosen concepts are handled here, where no delay can reorder them.

// When the page moves on by itself, nothing is decided until there has been time to see it. That outlasts a double click.
const TIME_TO_SEE = 500;
// A letter that follows other typing this closely is part of a word, and not a shortcut.
const TYPING_PAUSE = 800;
const STATUS_KEYS = { a: "approved", f: "flagged", r: "rejected", i: "ignored" };
const ROLE_KEYS = { s: "target", "/": "target", "+": "another", v: "value", u: "unit" };
const PROMPTS = {
  target: "Search the vocabulary", another: "Search for another target", value: "Search for a value", unit: "Search for a unit",
};
const FILTERS = { domains: "domain", vocabularies: "vocabulary", classes: "class" };
const FEW_RELATIVES = 2;

export default {
  template: `
    <section class="review" :class="{ ready: isReady, loading: !card && !error }" tabindex="-1" aria-label="The code under review">
      <template v-if="shown">
        <header>
          <h2 class="grow" :title="shown.title">{{ shown.title }}</h2>
          <span class="tag" :class="shown.tone">{{ shown.status }}</span>
          <q-btn flat round dense size="sm" icon="expand_less" aria-label="Previous code" title="Previous code (k)" @click="$emit('move', -1)" />
          <q-btn flat round dense size="sm" icon="expand_more" aria-label="Next code" title="Next code (j)" @click="$emit('move', 1)" />
          <q-btn flat round dense size="sm" icon="more_vert" aria-label="More for this code">
            <q-menu auto-close><q-list dense>
              <q-item clickable role="menuitem" @click="$emit('history', [...shown.key])"><q-item-section>History of this code</q-item-section></q-item>
              <q-item clickable role="menuitem" :disable="!shown.mappings.length" @click="request('clear')"><q-item-section>Clear my decision</q-item-section></q-item>
              <q-item clickable role="menuitem" @click="request('remove')"><q-item-section>Remove this code</q-item-section></q-item>
            </q-list></q-menu>
          </q-btn>
        </header>
        <div class="about source small">{{ shown.about }}</div>
        <div ref="body" class="review-body">
          <div v-for="fact in shown.facts" class="small">{{ fact }}</div>
          <div class="now small"><b>Now:</b> {{ shown.now }}</div>
          <div v-for="mapping in shown.mappings" class="mapping small">
            <span class="tag" :class="mapping.tone">{{ mapping.status }}</span>
            <span><button class="target" :disabled="!mapping.choice.id" @click="pickAs(mapping.choice, $event.shiftKey)">{{ mapping.name }}</button> <span class="quiet">{{ mapping.about }}</span></span>
          </div>
          <div v-for="comment in shown.comments" class="comment small lines"><b>{{ comment.by }}:</b> {{ comment.text }}</div>
          <div class="search">
            <input ref="search" v-model="sought" type="search" :placeholder="prompt + ' (s)'" :aria-label="prompt"
                   @keydown.enter="$event.isComposing || search()" @keydown.esc.prevent="endSearch" @search="sought || endSearch()">
            <div v-if="results?.choices" class="line">
              <select v-for="(name, filter) in FILTERS" :aria-label="name" :value="filters[filter] ?? ''"
                      @change="filters[filter] = $event.target.value; search()">
                <option value="">Any {{ name }}</option>
                <option v-for="choice in results.choices[filter]">{{ choice }}</option>
              </select>
            </div>
          </div>
          <div ref="candidates">
            <template v-for="(concept, n) in candidates" :key="concept.id">
              <button class="choice candidate" :class="{ here: isChosen(concept) }" :aria-pressed="isChosen(concept)"
                      :title="concept.why" @click="pick(concept, $event.shiftKey)">
                <kbd :class="{ none: n > 8 }">{{ n + 1 }}</kbd>
                <span class="grow"><span class="target">{{ concept.name }}</span><span class="quiet small">{{ concept.about }}</span></span>
                <span class="quiet small">{{ concept.score }}</span>
              </button>
            </template>
          </div>
          <div v-if="isSearching" class="line quiet small"><q-spinner /> Searching… The first search also indexes the vocabulary.</div>
          <div v-else-if="!candidates.length" class="quiet small">
            {{ results ? "No concept matches. Try fewer words, or another filter." : "No suggestions. Press Suggest, or search by name, code or id." }}
          </div>
          <div v-if="results && !isSearching" class="line">
            <button v-if="results.hasMore" class="link" @click="search(candidates.length)">More results</button>
            <button class="link" @click="endSearch">Back to the suggestions</button>
          </div>
        </div>
        <div v-if="hasRelatives" class="relatives small" aria-label="Around the chosen concept" role="group">
          <div v-for="group in relativeGroups">
            <b>{{ group.name }}: </b>
            <template v-for="(concept, n) in group.concepts.slice(0, showsAll ? undefined : FEW_RELATIVES)">
              {{ n ? "; " : "" }}<button v-if="concept.isTarget" class="link" :title="concept.about" @click="pickRelative(concept)">{{ concept.name }}</button>
              <span v-else title="It is not a standard concept, so it cannot be chosen.">{{ concept.name }}</span>
            </template>
            <button v-if="!showsAll && group.concepts.length > FEW_RELATIVES" class="link more" @click="showsAll = true">and {{ group.count - FEW_RELATIVES }} more</button>
            <span v-else-if="group.count > group.concepts.length"> and {{ group.count - group.concepts.length }} more</span>
          </div>
          <div v-if="relatives.synonyms.length"><b>Synonyms:</b> {{ relatives.synonyms.join("; ") }}</div>
        </div>
      </template>
      <div v-else class="review-body quiet">{{ card ? "No code passes these filters." : error ? "" : "Loading…" }}</div>
      <footer>
        <template v-if="shown">
          <div class="line wrap">
            <span v-for="(each, n) in chosen" class="chosen" :title="each.name + ' (' + each.id + ')'">
              <span class="clip">{{ each.role === "target" ? "" : each.role + ": " }}{{ each.name }}</span>
              <button :aria-label="'Drop ' + each.name" @click="choose(chosen.toSpliced(n, 1))">×</button>
            </span>
            <span v-if="!chosen.length" class="quiet small">No concept is chosen. Click one, or press its number.</span>
            <span v-else class="line small">
              <button class="link" title="Each target makes a row of its own (+)" @click="startSearch('another')">+ target</button>
              <button class="link" title="Add the value that goes with the target (v)" @click="startSearch('value')">+ value</button>
              <button class="link" title="Add the unit that goes with the target (u)" @click="startSearch('unit')">+ unit</button>
            </span>
          </div>
          <div v-if="preview && !question && !error" class="preview small" :class="{ 'note bad': preview.refusal, 'note warn': preview.loss }">
            <template v-if="preview.refusal">{{ preview.refusal }}</template>
            <template v-else><b>If you approve:</b> {{ preview.loss }} {{ preview.words }}</template>
          </div>
        </template>
        <div v-if="error" class="note bad small lines" role="alert">{{ error }}</div>
        <div v-if="question" class="note warn small question" role="alert">{{ question.words }}
          <div class="line">
            <button class="link" @click="agree">{{ question.yes }} <kbd>y</kbd></button>
            <button class="link" @click="question = null">Go back <kbd>Esc</kbd></button>
          </div>
        </div>
        <template v-if="shown">
          <input ref="comment" v-model="drafts[shown.key]" placeholder="Comment (c)" aria-label="Comment"
                 @keydown.enter="$event.isComposing || comment()" @keydown.esc="focus">
          <div class="decisions">
            <button v-for="(label, key) in { a: 'Approve', f: 'Flag', r: 'Reject', i: 'Ignore' }" :class="label.toLowerCase()"
                    :aria-label="label" :aria-keyshortcuts="key" :title="HINTS[key]" @click="$event.detail > 1 || decide(key)">
              {{ label }} <kbd>{{ key }}</kbd>
            </button>
          </div>
        </template>
        <div class="line small last">
          <span class="grow notice" role="status" :title="notice">{{ notice }}</span>
          <button v-if="undo" class="link" aria-label="Undo" :title="'You ' + undo.words" @click="$event.detail > 1 || takeBack()">Undo <kbd>z</kbd></button>
        </div>
      </footer>
    </section>`,
  emits: ["decide", "clear", "remove", "undo", "choose", "move", "comment", "search", "history"],
  data: () => ({
    card: 0, shown: null, notice: "", error: "", undo: null, question: null, drafts: {}, unconfirmed: [], isReady: false,
    chosen: [], choice: 0, preview: null, relatives: null, showsAll: false,
    sought: "", role: "target", filters: {}, results: null, searches: 0, isSearching: false,
    FILTERS, FEW_RELATIVES,
    HINTS: {
      a: "Store the chosen concepts",
      f: "Ask for a second look",
      r: "Mark the chosen concepts as wrong for this code",
      i: "Give it no mapping of your own. Its rows are still loaded, with the vocabulary's concepts or with concept 0.",
    },
  }),
  computed: {
    prompt() {
      return PROMPTS[this.role];
    },
    candidates() {
      return this.results?.found ?? this.shown.candidates;
    },
    relativeGroups() {
      const { parents, children, childCount } = this.relatives;
      const groups = [["Parents", parents, parents.length], ["Children", children, childCount]];
      return groups.filter(([, , count]) => count).map(([name, concepts, count]) => ({ name, concepts, count }));
    },
    hasRelatives() {
      return Boolean(this.relatives && (this.relativeGroups.length || this.relatives.synonyms.length));
    },
  },
  mounted() {
    document.addEventListener("keydown", this.onKey);
  },
  unmounted() {
    document.removeEventListener("keydown", this.onKey);
  },
  methods: {
    // What the server sends

    receive(message) {
      if (message.saved) delete this.drafts[message.saved];
      if (message.commented) this.unconfirmed.shift();
      if (message.notCommented) this.giveBack(this.unconfirmed.splice(0, 1));
      if (message.card) this.showCard(message);
      const isOutdated = (message.choice ?? this.choice) !== this.choice || (message.search ?? this.searches) !== this.searches;
      if (isOutdated || (message.question && !this.last)) return;
      for (const name of ["shown", "notice", "error", "undo", "question", "preview", "relatives"]) {
        if (name in message) this[name] = message[name];
      }
      if (message.question) this.waitToBeSeen();
      if (message.proposed?.length && !this.chosen.length && !this.sought) {
        this.choose((this.firstChosen = message.proposed));
        this.waitToBeSeen();
      }
      if (message.results) this.showResults(message.results);
    },
    showCard({ card, chosen, isUnasked }) {
      Object.assign(this, { card, chosen, error: "", question: null, preview: null, relatives: null, showsAll: false });
      this.firstChosen = chosen;
      this.choice++;
      this.resetSearch();
      this.$refs.body?.scrollTo(0, 0);
      if (isUnasked) this.waitToBeSeen();
      else if (!this.timer) this.isReady = true;
      const active = document.activeElement;
      if (!active?.matches("input, textarea") && !this.isCovered()) this.focus();
    },
    showResults({ found, filters, ...rest }) {
      this.results = { ...rest, found: [...(this.results?.found ?? []), ...found] };
      this.filters = filters ?? this.filters;
      this.isSearching = false;
    },
    waitToBeSeen() {
      clearTimeout(this.timer);
      this.isReady = false;
      this.timer = setTimeout(() => ((this.timer = null), (this.isReady = true)), TIME_TO_SEE);
    },

    // Keys

    focus() {
      this.$el.focus({ preventScroll: true });
    },
    isCovered: () => Boolean(document.querySelector(".q-dialog, .q-menu, .data-grid.full")),
    onKey(event) {
      const { key, target } = event, isInGrid = target.matches?.(".code-list .ag-cell");
      // On a button of the page, typing may be meant for a dialog that has not arrived yet.
      const isHere = isInGrid || target === document.body || (this.$el.contains(target) && !target.matches("input, select"));
      if (!key || !isHere || this.isCovered() || event.ctrlKey || event.metaKey || event.altKey) return;
      const step = { j: 1, k: -1, ...(isInGrid ? {} : { ArrowDown: 1, ArrowUp: -1 }) }[key];
      const action = step ? () => this.$emit("move", step) : this.actionOf(key);
      if (key.length === 1 && (!action || event.timeStamp - this.typedAt < TYPING_PAUSE)) {
        this.typedAt = event.timeStamp;
      } else if (action) {
        event.preventDefault();
        if (step || !event.repeat) action();
      }
    },
    actionOf(key) {
      if (key === "z") return this.takeBack;
      if (!this.shown) return null;
      if (key in STATUS_KEYS) return () => this.decide(key);
      if (key in ROLE_KEYS) return () => this.startSearch(ROLE_KEYS[key]);
      if (/^[1-9]$/.test(key)) return () => this.pickNumber(key);
      if (this.question) return { y: this.agree, Escape: () => (this.question = null) }[key];
      return { c: () => this.$refs.comment.focus(), x: () => this.request("clear"), Escape: this.endSearch }[key];
    },

    // Choosing

    isChosen(concept) {
      return this.chosen.some((each) => each.id === concept.id);
    },
    pickNumber(number) {
      // With no such candidate, the earlier choice must not be approved in its place.
      if (!this.candidates[number - 1]) return this.role === "target" && this.choose([]);
      this.pick(this.candidates[number - 1]);
      this.$refs.candidates.children[number - 1].scrollIntoView({ block: "nearest" });
    },
    pick({ id, name }, isAnother = false) {
      const role = this.role === "another" ? "target" : this.role;
      this.pickAs({ id, name, role }, isAnother || this.role === "another");
      if (this.role !== "target") this.resetSearch();
    },
    pickAs(choice, keepsAlike) {
      const kept = this.chosen.filter((each) => each.role !== choice.role || (keepsAlike && each.id !== choice.id));
      this.choose([...kept, choice]);
      this.focus();
    },
    pickRelative({ id, name }) {
      const old = this.chosen.at(-1), others = this.chosen.slice(0, -1);
      this.choose([...others.filter((each) => each.id !== id || each.role !== old.role), { id, name, role: old.role }]);
      this.focus();
    },
    choose(chosen) {
      Object.assign(this, { chosen, preview: null, relatives: null, showsAll: false, question: null, error: "" });
      this.last = null;
      this.$emit("choose", { card: this.card, choice: ++this.choice, chosen });
    },

    // Searching

    startSearch(role) {
      if (role !== this.role) this.resetSearch();
      this.role = role;
      this.$refs.search.focus();
      this.$refs.search.select();
    },
    search(offset = 0) {
      if (!this.sought.trim()) return this.endSearch();
      if (!offset) this.results = { ...this.results, found: [] };
      // Whoever searches for a target does not want the suggested one.
      if (!offset && this.role === "target") this.choose(this.chosen.filter((each) => each.role !== "target"));
      this.isSearching = true;
      const role = this.role === "another" ? "target" : this.role;
      this.$emit("search", { search: ++this.searches, text: this.sought, role, filters: this.filters, offset });
      this.focus();
    },
    endSearch() {
      if (this.results && !this.chosen.length) this.choose(this.firstChosen);
      this.resetSearch();
      this.focus();
    },
    resetSearch() {
      Object.assign(this, { sought: "", role: "target", filters: {}, results: null, isSearching: false });
      this.searches++;
    },

    // Deciding

    decide(key) {
      if (!this.isReady) return;
      const needsConcept = key === "a" || key === "r";
      if (needsConcept && (this.isSearching || !this.chosen.some((each) => each.role === "target"))) {
        this.error = "No concept is chosen. Click a candidate or press its number, or search.";
      } else {
        this.request("decide", { status: STATUS_KEYS[key], chosen: this.chosen, comment: this.drafts[this.shown.key] ?? "" });
      }
    },
    takeBack() {
      if (this.undo) this.request("undo", { change: this.undo.id });
    },
    request(kind, details = {}) {
      if (!this.isReady) return;
      this.last = { kind, details: { agreed: [], ...details } };
      [this.error, this.question] = ["", null];
      this.$emit(kind, { ...this.last.details, card: this.card });
    },
    agree() {
      const { kind, details } = this.last;
      this.request(kind, { ...details, agreed: [...details.agreed, this.question.name] });
    },
    comment() {
      const key = this.shown.key, text = this.drafts[key]?.trim();
      if (text) {
        this.unconfirmed.push({ key, text });
        window.socket.off("disconnect", this.onDisconnect).on("disconnect", this.onDisconnect);
        this.$emit("comment", { key, text });
      }
      delete this.drafts[key];
      this.focus();
    },
    onDisconnect() {
      if (this.unconfirmed.length) this.error = "The connection was lost, so your comment may not be saved. It is back in its box.";
      this.giveBack(this.unconfirmed.splice(0));
    },
    giveBack(comments) {
      for (const { key, text } of comments) this.drafts[key] = [text, this.drafts[key]].filter(Boolean).join(" ");
    },
  },
};
