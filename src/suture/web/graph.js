// The browser's half of graph.py, which gives every position. This only scales, scrolls and moves the focus.
const MARGIN = 12;
// A graph shrinks to the first scale to fit the window's height, and to the second to fit its width.
const COMFORTABLE = 0.75, READABLE = 0.62;
const ZOOM_STEP = 1.25;

export default {
  template: `
    <div class="graph" role="group" :aria-label="label" @keydown="onKey">
      <div class="graph-view" ref="view" @wheel="onWheel" @pointerdown="startDrag" @pointermove="drag">
        <div class="graph-sheet" :style="{width: whole[0] * scale + 'px', height: whole[1] * scale + 'px'}">
          <div class="graph-drawing" :style="{transform: 'scale(' + scale + ') translate(${MARGIN}px, ${MARGIN}px)'}">
            <svg :width="size[0]" :height="size[1]" aria-hidden="true">
              <marker :id="arrowhead" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8"
                      markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L8 4L0 8z" /></marker>
              <path v-for="edge in edges" :key="edge.id" class="graph-edge" :d="edge.path" :data-tone="edge.tone"
                    :class="{dashed: edge.is_dashed, lit: isLit(edge)}" :marker-end="'url(#' + arrowhead + ')'" />
            </svg>
            <button v-for="node in nodes" :key="node.id" type="button" class="graph-node" :style="placed(node.box)"
                    :class="{rounded: node.is_rounded}" :data-tone="node.tone" :data-node="node.id"
                    :aria-current="node.id === selected" :tabindex="node.id === tabStop ? 0 : -1"
                    :title="(node.title + '\\n' + node.subtitle).trim()" @click="$emit('node', node.id)"
                    @focus="focused = lit = node.id" @blur="lit = null"
                    @pointerenter="lit = node.id" @pointerleave="lit = null">
              <b>{{ node.title }}</b> <small v-if="node.subtitle">{{ node.subtitle }}</small>
            </button>
            <div v-for="edge in edges.filter((edge) => edge.box)" :key="edge.id" class="graph-label"
                 :style="placed(edge.box)">
              <component :is="labelsOpen ? 'button' : 'span'" :data-tone="edge.tone" :title="edge.label"
                         :tabindex="labelsOpen && [edge.source, edge.target].includes(tabStop) ? 0 : -1"
                         @click="$emit('edge', edge.id)">{{ edge.label }}</component>
            </div>
          </div>
        </div>
      </div>
      <div class="graph-tools">
        <span>Drag to move. Ctrl and the wheel zoom. Arrow keys follow the lines.</span>
        <button type="button" aria-label="Zoom out" title="Zoom out (-)" @click="zoom(1 / ${ZOOM_STEP})">−</button>
        <button type="button" aria-label="Zoom in" title="Zoom in (+)" @click="zoom(${ZOOM_STEP})">+</button>
        <button type="button" title="Show the whole graph (0)" @click="fit">Fit</button>
      </div>
    </div>`,
  props: { label: String, nodes: Array, edges: Array, size: Array, selected: String, labelsOpen: Boolean },
  emits: ["node", "edge"],
  data: () => ({ chosenScale: null, room: [0, 0], focused: null, lit: null, arrowhead: `arrow-${Math.random()}` }),
  computed: {
    whole() {
      return this.size.map((length) => length + 2 * MARGIN);
    },
    fittingScale() {
      return Math.min(1, this.room[0] / this.whole[0], this.room[1] / this.whole[1]);
    },
    // Until the user zooms, the graph is shown whole, unless it would then be too small to read.
    scale() {
      const least = Math.min(COMFORTABLE, Math.max(READABLE, this.room[0] / this.whole[0]));
      return this.chosenScale ?? Math.max(least, this.fittingScale);
    },
    tabStop() {
      return (this.node(this.focused) ?? this.node(this.selected) ?? this.nodes[0])?.id;
    },
    selectedPlace() {
      return String([this.selected, this.node(this.selected)?.box]);
    },
  },
  watch: {
    selectedPlace() {
      this.$nextTick(this.revealSelected);
    },
  },
  mounted() {
    this.resizes = new ResizeObserver(() => requestAnimationFrame(this.measure));
    this.resizes.observe(this.$el);
    this.measure();
    this.$nextTick(this.revealSelected);
  },
  // A node that moves among its siblings loses the focus.
  beforeUpdate() {
    if (this.$el.contains(document.activeElement)) this.hadFocus = document.activeElement;
  },
  updated() {
    this.hadFocus?.focus({ preventScroll: true });
    this.hadFocus = null;
  },
  unmounted() {
    this.resizes.disconnect();
  },
  methods: {
    measure() {
      if (!this.$refs.view) return;
      const tools = this.$el.offsetHeight - this.$refs.view.offsetHeight;
      const tallest = parseFloat(getComputedStyle(this.$el).maxHeight) || this.$el.offsetHeight;
      // Keeps room for a scroll bar, so that its coming and going cannot change the scale.
      this.room = [this.$el.clientWidth - 16, tallest - tools - 1];
    },
    node(id) {
      return this.nodes.find((node) => node.id === id);
    },
    button(id) {
      return this.$el.querySelector(`[data-node="${CSS.escape(id)}"]`);
    },
    placed: ([x, y, width, height]) => ({ left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` }),
    isLit(edge) {
      return [edge.source, edge.target].includes(this.lit ?? this.selected);
    },
    // Scrolls only the graph. scrollIntoView would move the page too.
    revealSelected() {
      const view = this.$refs.view;
      const node = this.button(this.selected)?.getBoundingClientRect();
      const frame = view?.getBoundingClientRect();
      if (!node || !frame) return;
      if (node.left < frame.left || node.right > frame.right) view.scrollLeft += middle(node).x - middle(frame).x;
      if (node.top < frame.top || node.bottom > frame.bottom) view.scrollTop += middle(node).y - middle(frame).y;
    },
    focusSelected() {
      this.$nextTick(() => this.button(this.selected ?? this.tabStop)?.focus({ preventScroll: true }));
    },
    fit() {
      this.measure();
      this.chosenScale = this.fittingScale;
    },
    // The point under the pointer, or else the middle of the view, stays where it is.
    async zoom(factor, point = middle(this.$refs.view.getBoundingClientRect())) {
      const view = this.$refs.view;
      const before = view.firstElementChild.getBoundingClientRect();
      this.chosenScale = Math.min(2.5, Math.max(0.1, this.scale * factor));
      await this.$nextTick();
      const after = view.firstElementChild.getBoundingClientRect();
      const grown = after.width / before.width;
      view.scrollBy(after.x + (point.x - before.x) * grown - point.x, after.y + (point.y - before.y) * grown - point.y);
    },
    onWheel(event) {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 400), { x: event.clientX, y: event.clientY });
    },
    startDrag(event) {
      const isOnSheet = event.target !== event.currentTarget && !event.target.closest("button");
      if (isOnSheet && event.pointerType === "mouse") event.currentTarget.setPointerCapture(event.pointerId);
    },
    drag(event) {
      const view = event.currentTarget;
      if (view.hasPointerCapture(event.pointerId)) view.scrollBy(-event.movementX, -event.movementY);
    },
    onKey(event) {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const from = this.node(event.target.dataset.node);
      if (event.key === "+" || event.key === "=") this.zoom(ZOOM_STEP);
      else if (event.key === "-") this.zoom(1 / ZOOM_STEP);
      else if (event.key === "0") this.fit();
      else if (from && event.key.startsWith("Arrow")) this.button(this.neighbour(from, event.key).id).focus();
      else return;
      event.preventDefault();
    },
    // Up and down stay in the layer. Left and right follow a line if there is one, or else go to the next layer.
    neighbour(from, key) {
      const [axis, sign] = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [1, -1], ArrowDown: [1, 1] }[key];
      const ends = this.edges.map((edge) => [edge.source, edge.target]).filter((pair) => pair.includes(from.id));
      const joined = new Set(ends.flat());
      const apart = (node, along) => node.box[along] - from.box[along];
      const ahead = this.nodes.filter((node) => sign * apart(node, axis) > 0 && (axis === 0 || apart(node, 0) === 0));
      const linked = ahead.filter((node) => joined.has(node.id));
      const nearer = (a, b) => sign * (apart(a, 0) - apart(b, 0)) || Math.abs(apart(a, 1)) - Math.abs(apart(b, 1));
      return (linked.length ? linked : ahead).sort(nearer)[0] ?? from;
    },
  },
};

function middle(rectangle) {
  return { x: rectangle.x + rectangle.width / 2, y: rectangle.y + rectangle.height / 2 };
}
