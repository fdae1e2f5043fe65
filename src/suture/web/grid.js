// The browser's half of grid.py: AG Grid's infinite row model, under a bar with the total and the tools.
import { AllCommunityModule, ModuleRegistry, createGrid, themeQuartz } from "nicegui-aggrid";

ModuleRegistry.registerModules([AllCommunityModule]);

const ROW = 28, HEADER = 32, SCROLLBAR = 16, FEW = 10, CHARACTER = 7.7, LONG = 190, SHRUNK = 150, WIDEST = 480, LEAST_ROWS = 6;
const SHORTEST = 2 * HEADER + 3 * ROW;
const THEME = themeQuartz.withParams({
  accentColor: "var(--source)",
  foregroundColor: "var(--ink)",
  borderColor: "var(--line)",
  headerBackgroundColor: "var(--wash)",
  headerFontWeight: 600,
  fontFamily: "inherit",
  fontSize: 13,
  dataFontSize: 13,
  headerFontSize: 12,
  spacing: 5,
  cellHorizontalPadding: 10,
  wrapperBorderRadius: 6,
});
const count = (number) => number.toLocaleString("en-US");

export default {
  template: `
    <div class="data-grid" :class="{ full: isFull, opens, loading: !columns && !error }" role="group" :aria-label="label"
         :aria-busy="pending > 0" @keydown.esc="leaveFull" @keyup.esc="$event => justLeft && stopOnce($event)">
      <div class="grid-bar">
        <span class="grid-total" aria-live="polite">{{ summary }}</span>
        <q-spinner v-if="pending" />
        <button v-if="isFiltered" class="grid-clear" @click="clearFilters">Clear filters</button>
        <span class="grid-gap"></span>
        <input v-if="columns?.length > ${FEW}" v-model="sought" type="search" class="grid-search"
               placeholder="Find a column" aria-label="Find a column">
        <q-btn v-if="unfiltered" flat round dense size="sm" icon="filter_list" aria-label="Filters" :title="help"
               :aria-pressed="hasFilterRow" @click="showFilters(!hasFilterRow)" />
        <q-btn v-if="total" flat round dense size="sm" icon="download" aria-label="Download" title="Download">
          <q-menu auto-close><q-list dense>
            <q-item v-for="kind in ['CSV', 'Parquet']" clickable role="menuitem" :href="download(kind)" download>
              <q-item-section>{{ rowCount(total) }} as {{ kind }}</q-item-section>
            </q-item>
          </q-list></q-menu>
        </q-btn>
        <q-btn v-if="unfiltered" flat round dense size="sm" :icon="isFull ? 'fullscreen_exit' : 'fullscreen'"
               aria-label="Full window" title="Full window" :aria-pressed="isFull" @click="isFull = !isFull" />
      </div>
      <div v-if="error" class="note bad lines" role="alert">{{ error }}
        <button class="grid-clear" @click="refresh">Try again</button>
      </div>
      <div v-for="note in notes" class="note warn small">{{ note }}</div>
      <div ref="table" v-show="columns?.length" class="grid-table"
           :style="{ height: pixels + 'px', minHeight: Math.min(pixels, ${SHORTEST}) + 'px' }"></div>
    </div>`,
  props: {
    url: String, label: String, initial: String, height: Number, block: Number, marked: Array, links: Array,
    opens: Boolean, selects: Boolean, keyed: Boolean, help: String, widths: Object, noun: String,
  },
  emits: ["view", "open", "choose"],
  data() {
    return {
      view: this.initial, columns: null, total: 0, unfiltered: 0, pending: 0, error: "", sought: "", notes: [],
      isFull: false, justLeft: false, hasFilterRow: false, rowsThatFit: LEAST_ROWS,
    };
  },
  computed: {
    isFiltered() {
      return Object.keys(JSON.parse(this.view).filters ?? {}).length > 0;
    },
    summary() {
      if (!this.columns) return this.error ? "" : "Reading the rows…";
      const rows = (this.total < this.unfiltered ? `${count(this.total)} of ` : "") + this.rowCount(this.unfiltered);
      const found = this.sought ? `${this.columns.filter(this.isSought).length} of ` : "";
      return this.columns.length > FEW ? `${rows} · ${found}${this.columns.length} columns` : rows;
    },
    pixels() {
      const rows = Math.max(1, Math.min(this.unfiltered, this.height ?? this.rowsThatFit));
      return rows * ROW + HEADER * (this.hasFilterRow ? 2 : 1) + SCROLLBAR;
    },
  },
  watch: {
    sought() {
      const state = this.columns.map((column, n) => ({ colId: `${n}`, hide: !this.isSought(column) }));
      this.api?.applyColumnState({ state });
    },
  },
  mounted() {
    this.refresh();
    addEventListener("resize", this.measure);
  },
  unmounted() {
    removeEventListener("resize", this.measure);
    this.isGone = true;
    this.api?.destroy();
  },
  methods: {
    rowCount(rows) {
      return `${count(rows)} ${this.noun}${rows === 1 ? "" : "s"}`;
    },
    isSought(column) {
      return column.name.toLowerCase().includes(this.sought.trim().toLowerCase());
    },
    download(kind) {
      return `${this.url}/${kind.toLowerCase()}?${new URLSearchParams({ view: this.view })}`;
    },
    measure() {
      const free = innerHeight - (this.$el.getBoundingClientRect().top + scrollY) - 3 * HEADER - SCROLLBAR - 36;
      this.rowsThatFit = Math.max(LEAST_ROWS, Math.floor(free / ROW));
    },
    leaveFull(event) {
      this.justLeft = this.isFull;
      this.isFull = false;
      if (this.justLeft) event.stopPropagation();
    },
    // Otherwise the same Escape would also close a dialog around the grid.
    stopOnce(event) {
      this.justLeft = false;
      event.stopPropagation();
    },

    // Reading rows

    async read(view, start) {
      this.pending++;
      const page = await fetch(`${this.url}?${new URLSearchParams({ view, start })}`)
        .then((response) => response.json())
        .catch(() => ({ error: "The workbench did not answer. Check that “suture ui” is still running." }));
      this.pending--;
      if (view === this.view) {
        this.error = page.error ?? "";
        if (!page.error) [this.total, this.unfiltered, this.notes] = [page.total, page.unfiltered, page.notes];
      }
      return page.error || this.isGone ? null : page;
    },
    async refresh() {
      const view = this.view, turn = (this.turn = Symbol());
      const page = await this.read(view, 0);
      if (!page || turn !== this.turn) return;
      this.first = { view, page };
      if (JSON.stringify(page.columns) !== JSON.stringify(this.columns)) return this.build(page);
      if (page.unfiltered > FEW && !this.hasFilterRow) this.showFilters(true);
      this.api.setGridOption("columnDefs", this.columnDefinitions(page));
      this.api.setRowCount(this.total, true);
      // With no rows the grid has no block to read again.
      this.api.getRenderedNodes().some((node) => node.data) ? this.api.refreshInfiniteCache() : this.api.purgeInfiniteCache();
    },
    async getRows({ startRow, successCallback }) {
      const view = this.currentView();
      if (view !== this.view) this.$emit("view", (this.view = view));
      const isRead = startRow === 0 && this.first?.view === view;
      const page = isRead ? this.first.page : await this.read(view, startRow);
      if (startRow === 0) this.first = null;
      if (!this.isGone) successCallback(page?.rows ?? [], page?.total ?? 0);
    },
    currentView() {
      const name = (id) => this.columns[id].name;
      const sorted = this.api.getColumnState().filter((each) => each.sort).sort((a, b) => a.sortIndex - b.sortIndex);
      const sort = sorted.map((each) => [name(each.colId), each.sort]);
      const filters = Object.entries(this.api.getFilterModel()).map(([id, model]) => [name(id), model.filter]);
      const parts = Object.entries({ sort, filters }).filter(([, pairs]) => pairs.length);
      return JSON.stringify(Object.fromEntries(parts.map(([part, pairs]) => [part, Object.fromEntries(pairs)])));
    },

    // Drawing them

    async build(page) {
      const { sort = {}, filters = {} } = JSON.parse(this.view);
      const byId = (chosen, make) =>
        Object.entries(chosen).flatMap(([name, value]) => {
          const position = page.columns.findIndex((column) => column.name === name);
          return position < 0 ? [] : [make(`${position}`, value)];
        });
      this.api?.destroy();
      this.api = null;
      this.columns = page.columns;
      this.sought = "";
      this.hasFilterRow = page.unfiltered > FEW || this.isFiltered;
      this.measure();
      // Until it has a width, the grid cannot tell which columns are in sight, and draws them all.
      await this.$nextTick();
      if (this.isGone) return;
      this.api = createGrid(this.$refs.table, {
        theme: THEME,
        rowHeight: ROW,
        headerHeight: HEADER,
        floatingFiltersHeight: HEADER,
        rowModelType: "infinite",
        cacheBlockSize: this.block,
        maxBlocksInCache: 100,
        blockLoadDebounceMillis: page.unfiltered > 20 * this.block ? 40 : undefined,
        // Leave room for the scroll bar even where it floats, or it would cover the last digit of a number.
        scrollbarWidth: SCROLLBAR,
        // The columns share out the width before the rows come, and do not do so again when a scroll bar appears.
        alwaysShowVerticalScroll: page.unfiltered > (this.height ?? this.rowsThatFit),
        rowBuffer: 4,
        localeText: { noRowsToShow: "No rows", noMatchingRows: "No row passes the filters" },
        animateRows: false,
        enableCellTextSelection: true,
        enableBrowserTooltips: true,
        ensureDomOrder: true,
        suppressDragLeaveHidesColumns: true,
        suppressColumnVirtualisation: page.columns.length <= 16,
        columnDefs: this.columnDefinitions(page),
        defaultColDef: this.columnDefaults(),
        initialState: {
          partialColumnState: true,
          sort: { sortModel: byId(sort, (colId, way) => ({ colId, sort: way })) },
          filter: {
            filterModel: Object.fromEntries(byId(filters, (id, filter) => [id, { filterType: "text", type: "contains", filter }])),
          },
        },
        rowClassRules: { current: ({ data }) => Boolean(data?.key) && data.key === this.current },
        onFirstDataRendered: () => this.showCurrent(this.current, this.currentPosition),
        getRowId: this.keyed ? ({ data }) => data.key : undefined,
        rowSelection: this.selects ? { mode: "multiRow", headerCheckbox: false } : undefined,
        selectionColumnDef: { width: 36, maxWidth: 36, pinned: "left" },
        // The arrow keys move between cells, so that Tab can leave a grid of any size.
        tabToNextCell: () => false,
        tabToNextHeader: ({ backwards }) => !backwards && this.total > 0 && this.firstCell(),
        onCellClicked: (cell) => getSelection().isCollapsed && this.open(cell),
        onCellKeyDown: (cell) => cell.event.key === "Enter" && this.open(cell),
        onSelectionChanged: ({ api }) => this.$emit("choose", { keys: api.getSelectedRows().map((row) => row.key) }),
        onGridReady: ({ api }) => {
          api.setGridOption("datasource", { getRows: this.getRows });
          this.showMarked(page);
        },
      });
    },
    columnDefaults() {
      return {
        filter: "agTextColumnFilter",
        filterParams: { filterOptions: ["contains"], maxNumConditions: 1, debounceMs: 300 },
        floatingFilter: this.hasFilterRow,
        suppressFloatingFilterButton: true,
        suppressHeaderFilterButton: true,
      };
    },
    columnDefinitions({ columns, rows }) {
      const pixels = (characters) => Math.min(WIDEST, Math.max(72, Math.ceil(characters * CHARACTER) + 22));
      const sizes = columns.map(({ name }, position) => {
        const lengths = rows.map((row) => (row.cells[position]?.length ?? 0) + (row.classes?.[name] ? 2.5 : 1));
        const given = Object.hasOwn(this.widths, name) && this.widths[name];
        const [header, cells] = given ? [0, given] : [pixels(name.length + 3), pixels(Math.max(0, ...lengths))];
        const width = Math.max(header, cells), isLong = cells > LONG;
        // The first column says which row this is, so it is not cut short.
        return { width, isLong, minWidth: isLong && position > 0 ? Math.max(header, SHRUNK) : width };
      });
      // Long text takes the spare width, if there is any, and shrinks if that saves scrolling sideways.
      const canFit = sizes.reduce((sum, size) => sum + size.minWidth, SCROLLBAR) <= this.$el.clientWidth;
      const hasLong = sizes.some((size) => size.isLong);
      return sizes.map(({ width, isLong, minWidth }, position) => ({
        ...this.columnDefinition(columns[position], position),
        ...(canFit && (isLong || !hasLong) ? { flex: width, minWidth } : { flex: null, width }),
      }));
    },
    columnDefinition(column, position) {
      const role = column.name.split(" ")[0];
      const classes = (row) => (Object.hasOwn(row?.classes ?? {}, column.name) ? row.classes[column.name] : "");
      return {
        colId: `${position}`,
        headerName: column.name,
        headerTooltip: `${column.name} (${column.type})`,
        headerClass: [column.isNumber && "ag-right-aligned-header", ["source", "target"].includes(role) && role].filter(Boolean),
        // The value holds the classes too, so that a refresh redraws a cell when either has changed.
        valueGetter: ({ data }) => data && JSON.stringify([data.cells[position], classes(data)]),
        cellClassRules: {
          number: () => column.isNumber,
          marked: ({ data }) => data && (this.marked.includes(column.name.toLowerCase()) || classes(data) === "marked"),
          link: ({ data }) => data && this.isLink(data, position),
        },
        cellRenderer: ({ data }) => {
          const span = document.createElement("span");
          span.title = span.textContent = data?.cells[position] ?? "";
          span.className = span.textContent ? classes(data) : "";
          return span;
        },
      };
    },
    showMarked(page) {
      const isMarked = ({ name }) => this.marked.includes(name.toLowerCase()) || page.rows[0]?.classes?.[name] === "marked";
      const position = page.columns.findIndex(isMarked);
      if (position >= 0) requestAnimationFrame(() => this.isGone || this.api.ensureColumnVisible(`${position}`, "middle"));
    },
    firstCell() {
      return { headerRowIndex: -1, column: this.api.getAllDisplayedVirtualColumns()[0] };
    },
    showFilters(isShown) {
      this.hasFilterRow = isShown;
      if (!isShown) this.clearFilters();
      this.api.setGridOption("defaultColDef", this.columnDefaults());
    },
    clearFilters() {
      if (this.api) return this.api.setFilterModel(null);
      this.$emit("view", (this.view = "{}"));
      this.refresh();
    },
    showCurrent(key, position) {
      const rowNodes = [this.current, key].map((each) => each && this.api?.getRowNode(each)).filter(Boolean);
      [this.current, this.currentPosition] = [key, position];
      if (rowNodes.length) this.api.redrawRows({ rowNodes });
      if (Number.isInteger(position) && this.api?.getDisplayedRowCount()) {
        this.api.setRowCount(this.total, true);
        if (position < this.total) this.api.ensureIndexVisible(position);
      }
    },
    clearSelection() {
      this.api?.deselectAll();
    },
    isLink(row, position) {
      return this.links.includes(this.columns[position].name) && ![null, "0"].includes(row.cells[position]);
    },
    open({ data, column }) {
      const name = this.columns[column.getColId()]?.name;
      if (data && name !== undefined && (this.opens || this.isLink(data, Number(column.getColId())))) {
        this.$emit("open", { key: data.key, column: name });
      }
    },
  },
};
