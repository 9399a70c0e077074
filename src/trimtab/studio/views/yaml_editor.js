// The browser's half of `yaml_editor.py`, which describes the protocol.
import * as CM from "nicegui-codemirror";

const fromServer = CM.Annotation.define();
const isDark = window.matchMedia("(prefers-color-scheme: dark)");

export default {
  template: "<div></div>",
  props: { shown: Object },
  watch: {
    shown({ document, text, edits }) {
      if (document !== this.document) this.view.setState(this.newState());
      else if (edits === this.edits) this.replaceText(text);
    },
  },
  async mounted() {
    this.edits = 0;
    this.theme = new CM.Compartment();
    this.language = new CM.Compartment();
    this.view = new CM.EditorView({ state: this.newState(), parent: this.$el });
    isDark.addEventListener("change", () => this.view.dispatch({ effects: this.theme.reconfigure(this.colors()) }));
    this.yaml = await CM.languages.find(({ name }) => name === "YAML").load();
    this.view.dispatch({ effects: this.language.reconfigure(this.yaml) });
  },
  methods: {
    colors() {
      return isDark.matches ? CM.themes.githubDark : CM.themes.githubLight;
    },
    // A new state has no undo history.
    newState() {
      this.document = this.shown.document;
      const extensions = [
        CM.basicSetup,
        CM.keymap.of([CM.indentWithTab]),
        CM.EditorView.lineWrapping,
        CM.EditorView.contentAttributes.of({ "aria-label": "YAML" }),
        CM.EditorView.updateListener.of(this.sendEdit),
        this.theme.of(this.colors()),
        this.language.of(this.yaml ?? []),
      ];
      return CM.EditorState.create({ doc: this.shown.text, extensions });
    },
    sendEdit({ docChanged, transactions, startState, state }) {
      if (!docChanged || transactions.every((each) => each.annotation(fromServer))) return;
      const [before, after] = [startState.doc.toString(), state.doc.toString()];
      this.$emit("edit", { document: this.document, number: ++this.edits, before, after });
    },
    // Only the range that differs is replaced, so that the cursor stays where it is.
    replaceText(text) {
      const old = this.view.state.doc.toString();
      if (old === text) return;
      let [from, to, end] = [0, old.length, text.length];
      while (from < Math.min(to, end) && old[from] === text[from]) from++;
      while (from < Math.min(to, end) && old[to - 1] === text[end - 1]) to--, end--;
      this.view.dispatch({ changes: { from, to, insert: text.slice(from, end) }, annotations: fromServer.of(true) });
    },
  },
};
